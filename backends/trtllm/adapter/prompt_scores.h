// The log probabilities of a prompt's own tokens, from an engine that gathers context logits.
#pragma once

#include <tensorrt_llm/executor/executor.h>

#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "abi.h"

namespace tgi {

// The prompts that wait for their logits. One thread may add while another takes.
class PromptScorer {
 public:
  explicit PromptScorer(int32_t vocab_size) : vocab_size_(static_cast<size_t>(vocab_size)) {}

  void add(TgiRequest const& request);
  void remove(uint64_t client_id);
  bool any() const { return any_; }

  // As in `TgiOutput::prompt`. Every response of a request holds its logits, and only the first
  // gets scores.
  std::vector<TgiScore> take(uint64_t client_id, tensorrt_llm::executor::Tensor const& logits);

 private:
  struct Prompt {
    std::vector<int32_t> tokens;
    size_t top_n;
  };

  std::map<uint64_t, Prompt>::node_type extract(uint64_t client_id);

  size_t const vocab_size_;
  std::mutex mutex_;
  std::map<uint64_t, Prompt> prompts_;
  std::atomic<bool> any_ = false;
};

}  // namespace tgi
