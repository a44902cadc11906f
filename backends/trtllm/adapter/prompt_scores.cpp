#include "prompt_scores.h"

#include <cuda_fp16.h>

#include <algorithm>

#include "translate.h"

namespace tgi {

void PromptScorer::add(TgiRequest const& request) {
  std::lock_guard lock(mutex_);
  prompts_[request.client_id] = {{request.tokens.begin(), request.tokens.end()},
                                 static_cast<size_t>(request.top_n)};
  any_ = true;
}

void PromptScorer::remove(uint64_t client_id) { extract(client_id); }

std::map<uint64_t, PromptScorer::Prompt>::node_type PromptScorer::extract(uint64_t client_id) {
  std::lock_guard lock(mutex_);
  auto node = prompts_.extract(client_id);
  any_ = !prompts_.empty();
  return node;
}

std::vector<TgiScore> PromptScorer::take(uint64_t client_id, tle::Tensor const& logits) {
  std::vector<TgiScore> scores;
  auto node = extract(client_id);
  if (node.empty()) return scores;
  auto const& prompt = node.mapped();
  // They are in host memory. Row i scores token i + 1, and is padded for the ranks.
  auto score = [&](auto const* row) {
    auto padded = logits.getSizeInBytes() / sizeof *row / prompt.tokens.size();
    for (size_t next = 1; next < prompt.tokens.size(); ++next, row += padded) {
      Distribution distribution({row, row + vocab_size_}, std::max<size_t>(prompt.top_n, 1));
      scores.push_back({prompt.tokens[next], distribution.logprob(prompt.tokens[next])});
      std::copy_n(distribution.top().begin(), prompt.top_n, std::back_inserter(scores));
    }
  };
  if (logits.getDataType() == tle::DataType::kFP16) {
    score(static_cast<__half const*>(logits.getData()));
  } else {
    score(static_cast<float const*>(logits.getData()));
  }
  return scores;
}

}  // namespace tgi
