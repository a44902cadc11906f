// Each test pins one place where the Executor's meaning differs from the obvious one.

#include "translate.h"

#include <gtest/gtest.h>

#include <cmath>

#include "requests.h"

namespace tgi {
namespace {

using Tokens = std::vector<int32_t>;
using Words = std::list<Tokens>;
using Reason = tle::FinishReason;

Tokens const kPrompt{5, 6, 7};
LogitRules const kNoRules("");

tle::SamplingConfig sampled(TgiSampling sampling) {
  auto request = greedy(kPrompt);
  request.sampling = sampling;
  return to_request(request, kVocabSize).samplingConfig;
}

TEST(Request, GreedyIsTopKOneAndNeverTemperatureZero) {
  auto sampling = to_request(greedy(kPrompt), kVocabSize).samplingConfig;
  EXPECT_EQ(sampling.topK, 1);
  EXPECT_EQ(sampling.temperature, 1);
  EXPECT_FALSE(sampling.topP);
}

TEST(Request, SamplingSetsTopPEvenAtOneAndAlwaysASeed) {
  auto sampling = sampled({UINT64_MAX, 0.5F, 0, 1, 0, 1, 0, 0});
  EXPECT_EQ(sampling.topP, 1);
  EXPECT_FALSE(sampling.topK);
  EXPECT_EQ(sampling.temperature, 0.5F);
  EXPECT_EQ(sampling.seed, UINT64_MAX);
}

TEST(Request, FiltersPassThrough) {
  auto sampling = sampled({1, 1, 40, 0.9F, 0.05F, 1, 0, 0});
  EXPECT_EQ(sampling.topK, 40);
  EXPECT_EQ(sampling.topP, 0.9F);
  EXPECT_EQ(sampling.minP, 0.05F);
}

TEST(Request, NothingIsSetThatWasNotAskedFor) {
  auto request = to_request(greedy(kPrompt), kVocabSize);
  EXPECT_EQ(request.inputTokenIds, kPrompt);
  EXPECT_EQ(request.clientId, 77U);
  EXPECT_EQ(request.endId, -1);
  EXPECT_EQ(request.samplingConfig.minTokens, 0);
  EXPECT_FALSE(request.outputConfig.returnLogProbs);
  EXPECT_FALSE(request.logitsPostProcessorName || request.guided || request.cacheSaltID);
}

TEST(Request, EveryOtherFieldArrives) {
  Tokens stops{1, 2}, banned{3};
  std::string_view pattern = "a+";
  auto given = greedy(kPrompt);
  given.stop_tokens = slice(stops);
  given.banned_tokens = slice(banned);
  given.end_id = 0;
  given.min_new_tokens = 2;
  given.grammar = slice(pattern);
  given.grammar_kind = TgiGrammar::kRegex;
  given.cache_salt = 9;
  auto request = to_request(given, kVocabSize);
  EXPECT_EQ(request.stopWords, (Words{{1}, {2}}));
  EXPECT_EQ(request.badWords, (Words{{3}}));
  EXPECT_EQ(request.endId, 0);
  EXPECT_EQ(request.samplingConfig.minTokens, 2);
  EXPECT_EQ(request.guided->guide, "a+");
  EXPECT_EQ(request.guided->guideType, tle::GuidedDecodingParams::GuideType::kREGEX);
  EXPECT_EQ(request.cacheSaltID, 9U);
}

TEST(Request, WhatWouldBreakAForwardPassIsRefused) {
  for (int32_t token : {-1, kVocabSize}) {
    Tokens tokens{token};
    std::vector<TgiBias> bias{{token, 1}};
    auto banning = greedy(kPrompt), biased = greedy(kPrompt);
    banning.banned_tokens = slice(tokens);
    biased.logit_bias = slice(bias);
    for (auto const& request : {greedy(tokens), banning, biased}) {
      EXPECT_THROW(to_request(request, kVocabSize), std::invalid_argument);
    }
  }
  EXPECT_THROW(sampled({1, INFINITY, 0, 1, 0, 1, 0, 0}), std::invalid_argument);
  EXPECT_THROW(sampled({1, 1, 0, 1, 0, 1, NAN, 0}), std::invalid_argument);
}

TEST(Config, TurnsOnWhatServesWell) {
  std::vector<TgiText> vocabulary{{"a", 1}, {nullptr, 0}};
  Tokens eos{1}, windows{512, 4096};
  auto given = small_config();
  given.block_reuse = given.chunked_context = given.cuda_graphs = true;
  given.kv_max_tokens = 4096;
  given.kv_memory_fraction = 0.5F;
  given.vocabulary = slice(vocabulary);
  given.eos_token_ids = slice(eos);
  given.attention_windows = slice(windows);
  auto config = to_config(given, kNoRules);
  EXPECT_EQ(config.kvCache.maxAttentionWindowVec, windows);
  EXPECT_TRUE(config.failFast);
  EXPECT_FALSE(config.normalizeLogProbs);
  EXPECT_EQ(config.scheduler.policy, tle::CapacitySchedulerPolicy::kGUARANTEED_NO_EVICT);
  EXPECT_TRUE(config.enableChunkedContext && config.kvCache.enableBlockReuse);
  EXPECT_TRUE(config.knobs.cudaGraphMode);
  EXPECT_EQ(config.knobs.cudaGraphCacheSize, 4);
  EXPECT_EQ(config.kvCache.maxTokens, 4096);
  EXPECT_EQ(config.kvCache.fraction, 0.5F);
  EXPECT_EQ(config.guided->encodedVocab, (std::vector<std::string>{"a", ""}));
  EXPECT_EQ(config.guided->stopTokenIds, eos);
}

TEST(Config, TurnsOffWhatTheExecutorHasOnByDefault) {
  auto config = to_config(small_config(), kNoRules);
  EXPECT_FALSE(config.logitsProcessor.replicate);
  EXPECT_FALSE(config.enableChunkedContext || config.kvCache.enableBlockReuse);
  EXPECT_FALSE(config.kvCache.enablePartialReuse || config.kvCache.maxTokens || config.guided);
}

TEST(Output, LogProbabilitiesAreTheTailOfACumulativeList) {
  tle::Result result;
  result.outputTokenIds = {{8, 9}};
  result.logProbs = {{-1, -2, -3, -4}};
  tle::Response response(1, result, 77);
  auto output = to_output(response);
  EXPECT_EQ(output.client_id, 77U);
  EXPECT_EQ(Tokens(output.tokens.begin(), output.tokens.end()), (Tokens{8, 9}));
  EXPECT_EQ(std::vector(output.logprobs.begin(), output.logprobs.end()), (std::vector{-3.F, -4.F}));
  EXPECT_EQ(output.finish, TgiFinish::kNotFinished);
}

TEST(Output, EmptyListsAreNotRead) {
  tle::Result result;
  EXPECT_EQ(to_output({1, result, 77}).tokens.size, 0U);
  result.outputTokenIds = {{8}};
  result.logProbs.emplace();
  EXPECT_EQ(to_output({1, result, 77}).logprobs.size, 0U);
  result.logProbs->emplace_back();
  EXPECT_EQ(to_output({1, result, 77}).logprobs.size, 0U);
}

TEST(Output, EveryFinalResultEnds) {
  for (auto [reason, finish] : {std::pair{Reason::kEND_ID, TgiFinish::kEndId},
                                {Reason::kSTOP_WORDS, TgiFinish::kStopToken},
                                {Reason::kLENGTH, TgiFinish::kLength},
                                {Reason::kCANCELLED, TgiFinish::kCancelled},
                                {Reason::kTIMED_OUT, TgiFinish::kFailed},
                                {Reason::kNOT_FINISHED, TgiFinish::kFailed},
                                {static_cast<Reason>(6), TgiFinish::kFailed}}) {
    tle::Result result;
    result.isFinal = true;
    result.finishReasons = {reason};
    auto output = to_output({1, result, 77});
    EXPECT_EQ(output.finish, finish);
    EXPECT_EQ(output.error.size > 0, finish == TgiFinish::kFailed);
  }
}

TEST(Output, AFailedPassIsToldFromAFailedRequest) {
  auto finish = [](std::string message) { return to_output({1, message, 77}).finish; };
  EXPECT_EQ(finish("Encountered an error in forwardAsync function: x"), TgiFinish::kForwardFailed);
  EXPECT_EQ(finish("Encountered an error in forwardSync function: x"), TgiFinish::kForwardFailed);
  EXPECT_EQ(finish("Encountered an error when fetching new request: x"), TgiFinish::kFailed);
}

TEST(Stats, CountWorkAndKeepTheLastCacheFigures) {
  auto iteration = [](int32_t prompts, int32_t decodes, int32_t used) {
    return tle::IterationStats{tle::KvCacheStats{100, used, 32},
                               tle::InflightBatchingStats{prompts, decodes}};
  };
  TgiStats stats{};
  update_stats(stats, {iteration(1, 3, 9), iteration(0, 4, 8), iteration(0, 0, 2), {}});
  EXPECT_EQ(stats.prefill_iterations, 1U);
  EXPECT_EQ(stats.decode_iterations, 1U);
  update_stats(stats, {});
  EXPECT_EQ(stats.prefill_iterations + stats.decode_iterations, 0U);
  EXPECT_EQ(stats.kv_tokens_used, 64U);
  EXPECT_EQ(stats.kv_tokens_total, 3200U);
}

TEST(Priority, ALowerOneIsHigherForTheExecutorAndStaysWithinItsRange) {
  float previous = 2;
  for (int64_t priority : std::vector<int64_t>{INT64_MIN, -50001, -50000, -1, 0, 1, 2, INT64_MAX}) {
    auto request = greedy(kPrompt);
    request.priority = priority;
    auto translated = to_request(request, kVocabSize).priority;
    EXPECT_TRUE(translated < previous && translated >= 0 && translated <= 1) << priority;
    previous = translated;
  }
}

}  // namespace
}  // namespace tgi
