// Between the C interface and the Executor's types.
//
// Objects are made with the shortest constructor and then setters, because the positional
// parameters move between releases.
#pragma once

#include <tensorrt_llm/executor/executor.h>

#include <deque>

#include "abi.h"
#include "logit_rules.h"

namespace tgi {

namespace tle = tensorrt_llm::executor;

// Both results refer to `rules`.
tle::ExecutorConfig to_config(TgiConfig const& config, LogitRules const& rules);
tle::LogitsPostProcessorConfig logits_processor(LogitRules const& rules, int32_t vocab_size);

// Throws on whatever the Executor would take in and then fail a whole forward pass on.
tle::Request to_request(TgiRequest const& request, int32_t vocab_size);

// The output points into the response.
TgiOutput to_output(tle::Response const& response);

struct Scores {
  std::vector<float> logprobs;
  std::vector<TgiScore> top;
};

// Gives the output its log probabilities from the logits processor. It then points into `scores`.
void add_scores(TgiOutput& output, DistributionQueue& distributions, Scores& scores);

// Counts the iterations anew, and keeps the cache figures if none of them has any.
void update_stats(TgiStats& stats, std::deque<tle::IterationStats> const& iterations);

}  // namespace tgi
