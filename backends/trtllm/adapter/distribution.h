// What needs a whole row of logits. It runs on the CPU, and only for the requests that ask.
#pragma once

#include <vector>

#include "abi.h"

namespace tgi {

// The model's own log probabilities at one position.
class Distribution {
 public:
  Distribution(std::vector<float> logits, size_t top_n);

  float logprob(int32_t token) const {
    return logits_.at(static_cast<size_t>(token)) - normalizer_;
  }
  // Likeliest first.
  std::vector<TgiScore> const& top() const { return top_; }

 private:
  std::vector<float> logits_;
  float normalizer_;
  std::vector<TgiScore> top_;
};

// The other logits become -infinity.
void keep_only(std::vector<float>& logits, std::vector<int32_t> const& tokens);

inline bool is_typical(TgiSampling const& sampling) {
  return sampling.temperature > 0 && sampling.typical_p < 1;
}

// Typical-p comes after top-k, top-p and min-p, so this applies all four. What they drop becomes
// -infinity, and the rest is unchanged.
void keep_typical(std::vector<float>& logits, TgiSampling const& sampling);

}  // namespace tgi
