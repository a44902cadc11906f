#include <algorithm>
#include <fstream>
#include <sstream>

#include "model.h"

namespace stand_in {
namespace {

std::string read(std::filesystem::path const& path) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error("Error opening engine file: " + path.string());
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

// The value of the first key of that name, at any depth.
int32_t number(std::string const& json, std::string const& key, int32_t otherwise) {
  auto at = json.find('"' + key + "\":");
  if (at == std::string::npos) return otherwise;
  at = json.find_first_not_of(' ', at + key.size() + 3);
  if (json[at] == 'n') return otherwise;
  if (json[at] == 't' || json[at] == 'f') return json[at] == 't';
  return std::stoi(json.substr(at, 12));
}

}  // namespace

Engine::Engine(std::filesystem::path const& path, tle::ExecutorConfig const& config)
    : folder(path), source(read(path / "rank0.engine")) {
  source.erase(source.find_last_not_of(" \n") + 1);
  auto json = read(path / "config.json");
  vocab_size = number(json, "vocab_size", 0);
  world_size = number(json, "world_size", 1);
  tokens_per_block = number(json, "tokens_per_block", 32);
  max_seq_len = number(json, "max_seq_len", 2048);
  max_draft_len = number(json, "max_draft_len", 0);
  normalize_logprobs = config.normalizeLogProbs;
  half_logits = json.find(R"("logits_dtype": "float16")") != std::string::npos;
  bool half = json.find(R"("dtype": "float16")") != std::string::npos;
  dtype = half ? tle::DataType::kFP16 : tle::DataType::kBF16;
  bool plugin = json.find(R"("lora_plugin": null)") == std::string::npos;
  max_lora_rank = plugin ? number(json, "max_lora_rank", 0) : 0;
  lora_cache_size = config.peftCache.numHostModuleLayer;
  // A token takes 1 KiB here.
  host_blocks = static_cast<int32_t>(config.kvCache.hostCacheSize >> 10) / tokens_per_block;
  windows = config.kvCache.maxAttentionWindowVec;
  logits_processor = config.logitsProcessor.processorBatched;

  auto built_batch_size = number(json, "max_batch_size", 2048);
  max_batch_size = config.maxBatchSize.value_or(built_batch_size);
  tle::require(0, max_batch_size <= built_batch_size,
               "Runtime configured max batch size must not exceed engine max batch size");
  max_num_tokens = number(json, "max_num_tokens", 8192);
  max_num_tokens = std::min(max_num_tokens, config.maxNumTokens.value_or(max_num_tokens));

  // What the engine cannot do is switched off, and what the cache cannot hold is cut, in silence.
  bool paged_context = number(json, "use_paged_context_fmha", 1);
  gathers_context_logits = number(json, "gather_context_logits", 0);
  block_reuse = config.kvCache.enableBlockReuse && paged_context && !gathers_context_logits;
  auto kv_tokens = config.kvCache.maxTokens.value_or(max_batch_size * max_seq_len);
  kv_blocks = (kv_tokens + tokens_per_block - 1) / tokens_per_block;
  auto widest = windows.empty() ? max_seq_len : std::min(max_seq_len, std::ranges::max(windows));
  if (kv_blocks * tokens_per_block < widest) {
    tle::require(0, !config.failFast, "Attention window too large to fit even a single sequence");
    max_seq_len = (kv_blocks - 1) * tokens_per_block + 1;
  }
  max_input_len = max_seq_len - 1;
  if (!config.enableChunkedContext || !paged_context) {
    max_input_len = std::min(max_input_len, max_num_tokens);
  }
}

}  // namespace stand_in
