#include "distribution.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace tgi {
namespace {

// A token this far below the likeliest has 1e-13 of its probability, and is not worth sorting.
constexpr float kNegligible = -30;

struct Candidate {
  size_t token;
  float score;  // A log probability, but for a constant.
  float rank;   // Lower is kept first.
};

double total_weight(std::vector<Candidate> const& candidates) {
  double total = 0;
  for (auto const& candidate : candidates) total += std::exp(candidate.score);
  return total;
}

// Candidates of equal rank are kept or dropped together.
void keep_through(std::vector<Candidate>& candidates, float last_rank) {
  std::erase_if(candidates, [=](auto const& candidate) { return candidate.rank > last_rank; });
}

// Keeps the fewest that hold this share of the probability.
void keep_mass(std::vector<Candidate>& candidates, float share) {
  std::ranges::sort(candidates, {}, &Candidate::rank);
  double missing = share * total_weight(candidates);
  auto last = std::ranges::find_if(candidates, [&](auto const& candidate) {
    return (missing -= std::exp(candidate.score)) <= 0;
  });
  if (last != candidates.end()) keep_through(candidates, last->rank);
}

}  // namespace

Distribution::Distribution(std::vector<float> logits, size_t top_n) : logits_(std::move(logits)) {
  float largest = std::ranges::max(logits_);
  double total = 0;
  for (float logit : logits_) total += std::exp(logit - largest);
  normalizer_ = largest + static_cast<float>(std::log(total));

  for (int32_t token = 0; token < std::ssize(logits_); ++token) {
    TgiScore score{token, logprob(token)};
    if (top_.size() == top_n && !(score.logprob > top_.back().logprob)) continue;
    auto place = std::ranges::upper_bound(top_, score.logprob, std::greater{}, &TgiScore::logprob);
    top_.insert(place, score);
    if (top_.size() > top_n) top_.pop_back();
  }
}

void keep_only(std::vector<float>& logits, std::vector<int32_t> const& tokens) {
  std::vector<float> kept(logits.size(), -INFINITY);
  for (auto token : tokens) kept[static_cast<size_t>(token)] = logits[static_cast<size_t>(token)];
  logits = std::move(kept);
}

void keep_typical(std::vector<float>& logits, TgiSampling const& sampling) {
  float largest = std::ranges::max(logits);
  std::vector<Candidate> candidates;
  for (size_t token = 0; token < logits.size(); ++token) {
    float score = (logits[token] - largest) / sampling.temperature;
    if (score > kNegligible) candidates.push_back({token, score, -score});
  }
  if (candidates.empty()) return;  // The logits are not finite.

  if (sampling.top_k > 0 && sampling.top_k < std::ssize(candidates)) {
    auto last = candidates.begin() + sampling.top_k - 1;
    std::ranges::nth_element(candidates, last, {}, &Candidate::rank);
    keep_through(candidates, last->rank);
  }
  if (sampling.top_p < 1) keep_mass(candidates, sampling.top_p);
  if (sampling.min_p > 0) keep_through(candidates, -std::log(sampling.min_p));

  // A token is typical if its surprise is near the mean, which is the entropy.
  double mean = 0;
  for (auto const& candidate : candidates) mean += std::exp(candidate.score) * candidate.score;
  mean /= total_weight(candidates);
  for (auto& candidate : candidates) {
    candidate.rank = static_cast<float>(std::abs(candidate.score - mean));
  }
  keep_mass(candidates, sampling.typical_p);

  std::vector<int32_t> tokens;
  for (auto const& candidate : candidates) tokens.push_back(static_cast<int32_t>(candidate.token));
  keep_only(logits, tokens);
}

}  // namespace tgi
