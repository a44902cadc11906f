#include <algorithm>
#include <chrono>
#include <string_view>

#include "translate.h"

namespace tgi {
namespace {

// How the Executor begins the message when `forwardSync` or `forwardAsync` has thrown.
constexpr std::string_view kForwardError = "Encountered an error in forward";

void set_error(TgiOutput& output, std::string_view message) {
  output.error = {message.data(), message.size()};
  output.finish =
      message.starts_with(kForwardError) ? TgiFinish::kForwardFailed : TgiFinish::kFailed;
}

void set_finish(TgiOutput& output, std::vector<tle::FinishReason> const& reasons) {
  switch (reasons.empty() ? tle::FinishReason::kNOT_FINISHED : reasons.front()) {
    case tle::FinishReason::kEND_ID:
      output.finish = TgiFinish::kEndId;
      return;
    case tle::FinishReason::kSTOP_WORDS:
      output.finish = TgiFinish::kStopToken;
      return;
    case tle::FinishReason::kLENGTH:
      output.finish = TgiFinish::kLength;
      return;
    case tle::FinishReason::kCANCELLED:
      output.finish = TgiFinish::kCancelled;
      return;
    case tle::FinishReason::kTIMED_OUT:
      return set_error(output, "the Executor timed the request out");
    default:
      return set_error(output, "the Executor ended the request and gave no reason");
  }
}

void set_tokens(TgiOutput& output, tle::Result const& result) {
  if (result.outputTokenIds.empty()) return;
  auto const& tokens = result.outputTokenIds.front();
  output.tokens = {tokens.data(), tokens.size()};
  if (!result.logProbs || result.logProbs->empty()) return;
  // The tokens are the new ones, but the log probabilities are all of them so far.
  auto const& all = result.logProbs->front();
  if (all.size() >= tokens.size()) {
    output.logprobs = {all.data() + (all.size() - tokens.size()), tokens.size()};
  }
}

TgiProgress progress(tle::RequestPerfMetrics const& metrics) {
  auto const& timing = metrics.timingMetrics;
  std::chrono::duration<float> prefill = timing.firstTokenTime - timing.firstScheduledTime;
  return {.reused_blocks = metrics.kvCacheMetrics.numReusedBlocks,
          .prefill_seconds = std::max(prefill.count(), 0.0F),
          .drafted = metrics.speculativeDecoding.totalDraftTokens,
          .accepted = metrics.speculativeDecoding.totalAcceptedDraftTokens};
}

}  // namespace

TgiOutput to_output(tle::Response const& response) {
  TgiOutput output{};
  output.client_id = response.getClientId().value();
  if (response.hasError()) {
    set_error(output, response.getErrorMsg());
    return output;
  }
  auto const& result = response.getResult();
  set_tokens(output, result);
  if (result.requestPerfMetrics) output.progress = progress(*result.requestPerfMetrics);
  if (result.isFinal) set_finish(output, result.finishReasons);
  return output;
}

void add_scores(TgiOutput& output, DistributionQueue& distributions, Scores& scores) {
  for (auto token : output.tokens) {
    auto distribution = distributions.pop();
    if (!distribution) return;
    scores.logprobs.push_back(distribution->logprob(token));
    scores.top.insert(scores.top.end(), distribution->top().begin(), distribution->top().end());
  }
  output.logprobs = {scores.logprobs.data(), scores.logprobs.size()};
  output.top = {scores.top.data(), scores.top.size()};
}

void update_stats(TgiStats& stats, std::deque<tle::IterationStats> const& iterations) {
  stats.prefill_iterations = 0;
  stats.decode_iterations = 0;
  for (auto const& iteration : iterations) {
    if (auto const& batch = iteration.inflightBatchingStats) {
      if (batch->numContextRequests > 0) {
        ++stats.prefill_iterations;
      } else if (batch->numGenRequests > 0) {
        ++stats.decode_iterations;
      }
    }
    if (auto const& cache = iteration.kvCacheStats) {
      auto block = static_cast<uint64_t>(cache->tokensPerBlock);
      stats.kv_tokens_used = block * static_cast<uint64_t>(cache->usedNumBlocks);
      stats.kv_tokens_total = block * static_cast<uint64_t>(cache->maxNumBlocks);
    }
  }
}

}  // namespace tgi
