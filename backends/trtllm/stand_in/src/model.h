// What draws the stand-in's tokens.
#pragma once

#include <tensorrt_llm/executor/executor.h>

namespace stand_in {

namespace tle = tensorrt_llm::executor;

// An engine folder: the figures of its `config.json`, as the Executor's configuration narrows them.
struct Engine {
  Engine(std::filesystem::path const& path, tle::ExecutorConfig const& config);

  std::filesystem::path folder;
  // The text of `rank0.engine`: "echo" with its options, or the folder of a checkpoint.
  std::string source;
  int32_t vocab_size, world_size, tokens_per_block, kv_blocks;
  int32_t max_batch_size, max_seq_len, max_input_len, max_num_tokens, max_draft_len;
  int32_t host_blocks;
  // 0 without the LoRA plugin, and then a request's adapter is dropped in silence.
  int32_t max_lora_rank;
  // How many modules of rank 1 the host's LoRA cache holds.
  int32_t lora_cache_size;
  tle::DataType dtype;
  bool block_reuse;
  bool normalize_logprobs;
  bool half_logits;
  bool gathers_context_logits;
  // Only these make a layer local, whatever the checkpoint says.
  std::vector<int32_t> windows;
  tle::LogitsPostProcessorBatched logits_processor;
};

// One forward pass's tokens for one request.
struct Draw {
  tle::IdType id;
  int32_t token;
  float logprob;
  int32_t cached_tokens;
};

// One request's part in a call of the logits processor.
struct LogitsRow {
  tle::IdType id;
  tle::IdType client_id;
  tle::BeamTokens tokens;
  float* logits;
};

inline void process_logits(Engine const& engine, std::vector<LogitsRow> const& rows) {
  if (rows.empty()) return;
  std::vector<tle::IdType> ids;
  std::vector<tle::Tensor> logits;
  std::vector<std::reference_wrapper<tle::BeamTokens const>> tokens;
  std::vector<std::optional<tle::IdType>> client_ids;
  for (auto const& row : rows) {
    ids.push_back(row.id);
    logits.push_back(tle::Tensor::of(tle::DataType::kFP32, row.logits, {engine.vocab_size}));
    tokens.emplace_back(row.tokens);
    client_ids.emplace_back(row.client_id);
  }
  engine.logits_processor(ids, logits, tokens, nullptr, client_ids);
}

// It draws until a request is removed: endings are the batch's business. Any call may throw.
class Model {
 public:
  virtual ~Model() = default;
  virtual void add(tle::IdType id, tle::Request const& request) = 0;
  virtual void remove(tle::IdType id) = 0;
  // A request may have several draws, or none.
  virtual std::vector<Draw> forward() = 0;
  // After the first draw of a request that asked: a row for each token of its prompt.
  virtual std::vector<float> context_logits(tle::IdType id) = 0;
};

// The sampler's rule: with neither top-k nor top-p it is greedy, and a temperature of 0 means 1 but
// sets to 1 whichever of those two was given.
inline bool is_greedy(tle::SamplingConfig const& sampling) {
  if (!sampling.topK) return !sampling.topP;
  return sampling.temperature == 0 || sampling.topK == 1 || (sampling.topK == 0 && !sampling.topP);
}

std::unique_ptr<Model> echo_model(Engine const& engine);

// Lives in a library of its own, so that the rest needs no Python.
extern "C" Model* stand_in_python_model(Engine const& engine, tle::ExecutorConfig const& config,
                                        char const* library_folder);

}  // namespace stand_in
