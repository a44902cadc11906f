#include "batch.h"

#include <cuda_fp16.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <span>
#include <thread>

namespace stand_in {

using Finish = tle::FinishReason;
using Clock = std::chrono::steady_clock;

namespace {

// Each is a module's id, its layer and its rank.
std::span<std::array<int32_t, 3> const> rows_of(tle::LoraConfig const& lora) {
  return {static_cast<std::array<int32_t, 3> const*>(lora.config.data), lora.config.bytes / 12};
}

}  // namespace

std::string Batch::lora_refusal(tle::LoraConfig const& lora) const {
  if (lora.weights.type != engine_.dtype) {
    return "Expected lora weights to be the same data type as base model";
  }
  std::map<tle::IdType, tle::LoraConfig const*> in_use{{lora.taskId, &lora}};
  for (auto const& [id, active] : active_) {
    if (auto const& other = active.request.lora) in_use.emplace(other->taskId, &*other);
  }
  int32_t size = 0;
  for (auto [task, held] : in_use) {
    for (auto [kind, layer, rank] : rows_of(*held)) {
      if (rank < 1 || rank > engine_.max_lora_rank) return "Invalid low_rank";
      size += rank;
    }
  }
  return size > engine_.lora_cache_size ? "PEFT Cache is full. Could not store taskId" : "";
}

float Batch::lowest_priority() const {
  float lowest = 1;
  for (auto const& [id, active] : active_) lowest = std::min(lowest, active.request.priority);
  return lowest;
}

void Batch::take(tle::IdType id, tle::Request request) {
  if (engine_.max_lora_rank == 0) request.lora.reset();
  auto prompt = static_cast<int32_t>(request.inputTokenIds.size());
  std::string refusal;
  if (prompt > engine_.max_input_len) {
    refusal = "Prompt length (" + std::to_string(prompt) + ") exceeds maximum input length (" +
              std::to_string(engine_.max_input_len) + ").";
  } else if (request.endId < -1 || request.endId >= engine_.vocab_size) {
    refusal = "EndId is not within acceptable range.";
  } else if (request.guided && !guided_decoding_) {
    refusal = "Request is specified with GuidedDecodingParams, but GuidedDecoder is not setup.";
  } else if (request.logitsPostProcessorName && !engine_.logits_processor) {
    refusal = "Batched logits post processor is not defined.";
  } else if (request.outputConfig.returnContextLogits && !engine_.gathers_context_logits) {
    refusal = "Return context logit need to build engine with gather_context_logits";
  } else if (request.lora) {
    refusal = lora_refusal(*request.lora);
  }
  if (!refusal.empty()) {
    auto message = "Encountered an error when fetching new request: " + refusal;
    responses_.emplace_back(id, message, request.clientId);
    return;
  }
  request.maxTokens =
      std::min(request.maxTokens, engine_.max_seq_len - prompt - engine_.max_draft_len);
  active_.emplace(id, std::move(request));
}

bool Batch::cancel(tle::IdType id) {
  auto found = active_.find(id);
  if (found != active_.end()) found->second.cancelled = true;
  return found != active_.end();
}

// By priority and then arrival, and only with room for the longest answer that the request allows.
int32_t Batch::schedule() {
  std::multimap<float, tle::IdType, std::greater<>> waiting;
  for (auto const& [id, active] : active_) {
    if (active.blocks == 0) waiting.emplace(active.request.priority, id);
  }
  auto running = std::ssize(active_) - std::ssize(waiting);
  int32_t started = 0;
  for (auto [priority, id] : waiting) {
    if (running + started == engine_.max_batch_size) break;
    auto& active = active_.at(id);
    auto const& request = active.request;
    auto tokens = static_cast<int32_t>(request.inputTokenIds.size()) + request.maxTokens;
    auto blocks = (tokens + engine_.tokens_per_block - 1) / engine_.tokens_per_block;
    if (used_blocks_ + blocks > engine_.kv_blocks) break;
    used_blocks_ += active.blocks = blocks;
    active.metrics.timingMetrics.firstScheduledTime = Clock::now();
    ++started;

    auto in_range = [&](int32_t token) { return token >= 0 && token < engine_.vocab_size; };
    tle::require(0, std::ranges::all_of(request.inputTokenIds, in_range), "illegal memory access");
    model_->add(id, request);
  }
  return started;
}

// Tests write "fail", "fail-once" or "hang" to the file `fault` in the engine's folder.
void Batch::inject_fault() const {
  auto path = engine_.folder / "fault";
  std::string fault;
  std::ifstream(path) >> fault;
  if (fault == "fail-once") std::filesystem::remove(path);
  if (fault.starts_with("fail")) {
    throw std::runtime_error("CUDA runtime error: injected fault\n1 0x7f00 stack frame");
  }
  while (fault == "hang" && std::filesystem::exists(path)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

// In the logits' own type, and padded for the ranks with values that must not be read.
tle::Tensor Batch::gather(tle::IdType id) const {
  auto logits = model_->context_logits(id);
  int64_t size = engine_.vocab_size, rows = std::ssize(logits) / size;
  auto padded = (size + engine_.world_size - 1) / engine_.world_size * engine_.world_size;
  auto type = engine_.half_logits ? tle::DataType::kFP16 : tle::DataType::kFP32;
  auto tensor = tle::Tensor::cpu(type, {rows, padded});
  auto fill = [&](auto* out) {
    std::fill_n(out, rows * padded, 1000.0F);
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(logits.begin() + row * size, size, out + row * padded);
    }
  };
  engine_.half_logits ? fill(static_cast<__half*>(tensor.data))
                      : fill(static_cast<float*>(tensor.data));
  return tensor;
}

// The end id is not emitted and a stop word is. On a tie: the end id, a stop word, the length.
void Batch::accept(Active& active, Draw const& draw) const {
  auto const& request = active.request;
  auto& metrics = active.metrics;
  if (active.finish != Finish::kNOT_FINISHED) return;
  if (active.generated == 0) {
    if (request.outputConfig.returnContextLogits) active.context_logits = gather(draw.id);
    metrics.timingMetrics.firstTokenTime = Clock::now();
    metrics.kvCacheMetrics.numReusedBlocks = draw.cached_tokens / engine_.tokens_per_block;
  }
  if (draw.token == request.endId) {
    active.finish = Finish::kEND_ID;
    return;
  }
  if (active.unsent.empty()) {
    metrics.speculativeDecoding.totalDraftTokens += engine_.max_draft_len;
  } else {
    ++metrics.speculativeDecoding.totalAcceptedDraftTokens;
  }
  active.unsent.push_back(draw.token);
  if (request.outputConfig.returnLogProbs) {
    bool only_candidate = engine_.normalize_logprobs && is_greedy(request.samplingConfig);
    active.logprobs.push_back(only_candidate ? 0 : draw.logprob);
  }
  if (++active.generated >= request.maxTokens) active.finish = Finish::kLENGTH;
  auto matches = [&](auto const& word) { return word.size() == 1 && word[0] == draw.token; };
  if (std::ranges::any_of(request.stopWords, matches)) active.finish = Finish::kSTOP_WORDS;
}

// The tokens are the new ones; the log probabilities are all of them so far.
void Batch::respond(tle::IdType id, Active& active) {
  auto const& output = active.request.outputConfig;
  tle::Result result;
  result.isFinal = active.finish != Finish::kNOT_FINISHED;
  result.outputTokenIds.push_back(std::exchange(active.unsent, {}));
  result.finishReasons = {active.finish};
  if (output.returnLogProbs) result.logProbs.emplace(1, active.logprobs);
  result.contextLogits = active.context_logits;
  if (output.returnPerfMetrics) result.requestPerfMetrics = active.metrics;
  responses_.emplace_back(id, std::move(result), active.request.clientId);
}

void Batch::release(tle::IdType id, Active const& active) {
  used_blocks_ -= active.blocks;
  model_->remove(id);
}

tle::IterationStats Batch::iterate() {
  tle::InflightBatchingStats counts{};
  try {
    counts.numContextRequests = schedule();
    inject_fault();
    for (auto const& draw : model_->forward()) accept(active_.at(draw.id), draw);
  } catch (std::exception const& error) {
    auto message = std::string("Encountered an error in forwardAsync function: ") + error.what();
    for (auto const& [id, active] : active_) {
      responses_.emplace_back(id, message, active.request.clientId);
      release(id, active);
    }
    active_.clear();
  }
  for (auto next = active_.begin(); next != active_.end();) {
    auto& [id, active] = *next;
    if (active.blocks == 0) {
      ++next;
      continue;
    }
    ++counts.numGenRequests;
    if (active.cancelled && active.finish == Finish::kNOT_FINISHED) {
      active.finish = Finish::kCANCELLED;
      active.unsent.clear();
    }
    bool finished = active.finish != Finish::kNOT_FINISHED;
    if (finished || !active.unsent.empty()) respond(id, active);
    if (finished) release(id, active);
    next = finished ? active_.erase(next) : std::next(next);
  }
  counts.numGenRequests = std::max(counts.numGenRequests - counts.numContextRequests, 0);
  // Whatever is not free on the GPU counts as used, and so all of the host tier does.
  auto host = engine_.host_blocks;
  return {
      tle::KvCacheStats{engine_.kv_blocks + host, used_blocks_ + host, engine_.tokens_per_block},
      counts};
}

}  // namespace stand_in
