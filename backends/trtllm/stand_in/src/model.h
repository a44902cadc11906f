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
  bool block_reuse;
  bool normalize_logprobs;
};

// One forward pass's tokens for one request.
struct Draw {
  tle::IdType id;
  int32_t token;
  float logprob;
  int32_t cached_tokens;
};

// It draws until a request is removed: endings are the batch's business. Any call may throw.
class Model {
 public:
  virtual ~Model() = default;
  virtual void add(tle::IdType id, tle::Request const& request) = 0;
  virtual void remove(tle::IdType id) = 0;
  // A request may have several draws, or none.
  virtual std::vector<Draw> forward() = 0;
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
