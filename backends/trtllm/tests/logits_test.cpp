// The logits processor and its kernel, called as the Executor calls them.

#include <cuda_fp16.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>

#include "requests.h"
#include "translate.h"

namespace tgi {
namespace {

using Logits = std::vector<float>;

template <typename Logit>
struct Row {
  uint64_t client_id;
  tle::BeamTokens tokens;
  std::vector<Logit> logits{4.F, -4.F, 4.F, -4.F};
};

template <typename Logit = float>
std::vector<Logits> processed(LogitRules const& rules, std::vector<Row<Logit>> rows) {
  auto type = sizeof(Logit) == 2 ? tle::DataType::kFP16 : tle::DataType::kFP32;
  std::vector<tle::Tensor> tensors;
  std::vector<std::reference_wrapper<tle::BeamTokens const>> tokens;
  std::vector<std::optional<tle::IdType>> client_ids;
  for (auto& row : rows) {
    tensors.push_back(tle::Tensor::of(type, row.logits.data(), {std::ssize(row.logits)}));
    tokens.emplace_back(row.tokens);
    client_ids.emplace_back(row.client_id);
  }
  auto vocab_size = static_cast<int32_t>(rows.front().logits.size());
  logits_processor(rules, vocab_size).processorBatched({}, tensors, tokens, nullptr, client_ids);
  std::vector<Logits> result;
  for (auto const& row : rows) result.emplace_back(row.logits.begin(), row.logits.end());
  return result;
}

TgiRequest penalised(uint64_t client_id, float repetition, float frequency, float presence) {
  TgiRequest request{};
  request.client_id = client_id;
  request.prompt_length = 2;
  request.sampling = {0, 0, 0, 1, 0, repetition, frequency, presence};
  return request;
}

TEST(Logits, EachRowGetsItsOwnPenaltiesWhereverItIsInTheBatch) {
  LogitRules rules("");
  rules.add(penalised(1, 2, 0, 0));
  rules.add(penalised(2, 1, 0.5F, 1));
  Row<float> first{1, {{0, 1, 1}}}, second{2, {{0, 1, 2, 2, 3}}}, ended{3, {{0, 1}}};
  Logits repeated{2, -8, 4, -4}, counted{4, -4, 2, -5.5F};
  EXPECT_EQ(processed<float>(rules, {first, second}), (std::vector{repeated, counted}));
  EXPECT_EQ(processed<float>(rules, {second, first}), (std::vector{counted, repeated}));
  EXPECT_EQ(processed<float>(rules, {ended}).front(), ended.logits);
}

TEST(Logits, TheBiasComesFirstAndTheCountsLast) {
  std::vector<TgiBias> bias{{1, 10}, {3, -1}};
  auto request = penalised(1, 2, 0.25F, 0.5F);
  request.logit_bias = slice(bias);
  LogitRules rules("");
  rules.add(request);
  Logits expected{2, 2.25F, 4, -5};
  EXPECT_EQ(processed<float>(rules, {{1, {{0, 0, 1}}}}).front(), expected);
  EXPECT_EQ(processed<__half>(rules, {{1, {{0, 0, 1}}}}).front(), expected);
}

TEST(Logits, HalfPrecisionDoesNotOverflow) {
  LogitRules rules("");
  rules.add(penalised(1, 1e-30F, 0, 0));
  rules.add(penalised(2, 1e30F, 0, 0));
  EXPECT_EQ(processed<__half>(rules, {{1, {{0, 1}}}, {2, {{0, 1}}}}),
            (std::vector<Logits>{{65504, 0, 4, -4}, {0, -65504, 4, -4}}));
}

TEST(Logits, EditsFillSeveralBlocksOfThreads) {
  LogitRules rules("");
  rules.add(penalised(1, 2, 0, 0));
  Row<float> row{1, {{}}, Logits(700, 4)};
  for (int32_t token = 0; token < 700; ++token) row.tokens.front().push_back(token);
  EXPECT_EQ(processed<float>(rules, {row}).front(), Logits(700, 2));
}

// The entropy of these is 1.54, which 0.2 is nearest to in surprise, then 0.15, 0.35 and 0.1.
Logits const kSpread{std::log(0.1F), std::log(0.35F), std::log(0.15F), std::log(0.2F),
                     std::log(0.2F)};

template <typename Logit = float>
std::vector<int32_t> survivors(TgiSampling sampling, std::vector<int32_t> const& banned = {}) {
  auto request = penalised(1, 1, 0, 0);
  request.sampling = sampling;
  request.banned_tokens = slice(banned);
  LogitRules rules("");
  rules.add(request);
  auto row = processed<Logit>(rules, {{1, {{0, 1}}, {kSpread.begin(), kSpread.end()}}}).front();
  std::vector<int32_t> tokens;
  for (int32_t token = 0; token < std::ssize(row); ++token) {
    if (std::isfinite(row[static_cast<size_t>(token)])) tokens.push_back(token);
  }
  return tokens;
}

TEST(Logits, TypicalPKeepsTheTokensNearestTheEntropy) {
  EXPECT_EQ(survivors({0, 1, 0, 1, 0, 1, 0, 0, 0.1F}), (std::vector{3, 4}));
  EXPECT_EQ(survivors({0, 1, 0, 1, 0, 1, 0, 0, 0.5F}), (std::vector{2, 3, 4}));
  EXPECT_EQ(survivors<__half>({0, 1, 0, 1, 0, 1, 0, 0, 0.8F}), (std::vector{1, 2, 3, 4}));
}

TEST(Logits, TypicalPComesAfterBansAndTheOtherFilters) {
  EXPECT_EQ(survivors({0, 1, 0, 1, 0, 1, 0, 0, 0.1F}, {2, 3, 4}), (std::vector{1}));
  EXPECT_EQ(survivors({0, 0.1F, 0, 1, 0, 1, 0, 0, 0.5F}), (std::vector{1}));
  EXPECT_EQ(survivors({0, 1, 2, 1, 0, 1, 0, 0, 0.99F}), (std::vector{1, 3, 4}));
  EXPECT_EQ(survivors({0, 1, 0, 0.3F, 0, 1, 0, 0, 0.99F}), (std::vector{1}));
  EXPECT_EQ(survivors({0, 1, 0, 1, 0.4F, 1, 0, 0, 0.99F}), (std::vector{1, 2, 3, 4}));
}

TEST(Logits, LogProbabilitiesAreTakenBeforeAnyEdit) {
  auto request = penalised(1, 2, 0, 0);
  request.top_n = 2;
  LogitRules rules("");
  rules.add(request);
  processed<float>(rules, {{1, {{0, 1}}, kSpread}});
  std::vector<int32_t> drawn{0};
  TgiOutput output{};
  output.tokens = slice(drawn);
  Scores scores;
  add_scores(output, rules.find(1)->distributions, scores);
  ASSERT_EQ(output.top.size, 2U);
  EXPECT_NEAR(output.logprobs.data[0], std::log(0.1F), 1e-6);
  EXPECT_NEAR(output.top.data[0].logprob, std::log(0.35F), 1e-6);
  EXPECT_EQ((std::pair{output.top.data[0].token, output.top.data[1].token}), (std::pair{1, 3}));
}

TEST(Logits, ABadWordCountsOnlyInTheAnswer) {
  std::vector<int32_t> words{0, -1, 1, 2, 3, -1};
  auto request = penalised(1, 1, 0, 0);
  request.bad_words = slice(words);
  LogitRules rules("");
  rules.add(request);
  EXPECT_EQ(processed<float>(rules, {{1, {{0, 0, 1, 2}}}, {1, {{0, 1, 2}}}}),
            (std::vector<Logits>{{kBanned, -4, 4, kBanned}, {kBanned, -4, 4, -4}}));
}

TEST(Logits, TheLastPipelineStageReadsTheLeadersRules) {
  auto folder = testing::TempDir() + "rules-XXXXXX";
  ASSERT_TRUE(mkdtemp(folder.data()));
  LogitRules leader(folder), last_stage(folder);
  std::vector<TgiBias> bias{{2, 1}, {3, 2}};
  auto request = penalised(1, 2, 0, 0);
  request.logit_bias = slice(bias);
  std::vector<int32_t> allowed{0, 2, 3}, words{3, -1};
  request.allowed_tokens = slice(allowed);
  request.bad_words = slice(words);
  leader.add(request);
  EXPECT_EQ(processed<float>(last_stage, {{1, {{0, 1}}}}).front(),
            (Logits{2, -INFINITY, 5, kBanned}));
  leader.remove(1);
  EXPECT_TRUE(std::filesystem::is_empty(folder));
  std::filesystem::remove(folder);
}

}  // namespace
}  // namespace tgi
