// The C interface, called as the Rust side calls it.

#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <thread>

#include "requests.h"

namespace {

class Abi : public testing::Test {
 protected:
  struct Answer {
    std::vector<int32_t> tokens;
    std::vector<TgiScore> prompt;
    TgiFinish finish = TgiFinish::kNotFinished;
    std::string error;
  };

  void SetUp() override {
    folder_ = testing::TempDir() + "engine-XXXXXX";
    ASSERT_TRUE(mkdtemp(folder_.data()));
    write("config.json", R"({"vocab_size": 1024, "max_batch_size": 4, "max_seq_len": 1000000})");
    write("rank0.engine", "echo");
    config_.engine_folder = slice(folder_);
  }

  void TearDown() override {
    EXPECT_STREQ(executor_ ? tgi_destroy(executor_) : nullptr, nullptr);
    std::filesystem::remove_all(folder_);
  }

  void write(std::string name, char const* content) {
    std::ofstream(folder_ + "/" + name) << content;
  }

  static std::string message(char const* status) { return status ? status : ""; }

  std::string create() { return message(tgi_create(&config_, &executor_)); }

  std::string enqueue(TgiRequest const& request) {
    return message(tgi_enqueue(executor_, &request, &last_id_));
  }

  // Until that many requests have ended.
  std::map<uint64_t, Answer> collect(size_t count) {
    std::map<uint64_t, Answer> answers;
    for (TgiStep step{}; count > 0;) {
      EXPECT_STREQ(tgi_await(executor_, 1000, &step), nullptr);
      for (auto const& output : step.outputs) {
        auto& answer = answers[output.client_id];
        EXPECT_EQ(answer.finish, TgiFinish::kNotFinished) << "an output after the last";
        answer.tokens.insert(answer.tokens.end(), output.tokens.begin(), output.tokens.end());
        answer.prompt.insert(answer.prompt.end(), output.prompt.begin(), output.prompt.end());
        answer.finish = output.finish;
        answer.error = text(output.error);
        count -= output.finish != TgiFinish::kNotFinished;
      }
    }
    return answers;
  }

  Answer answer(TgiRequest const& request) {
    EXPECT_EQ(enqueue(request), "");
    return collect(1)[request.client_id];
  }

  std::vector<int32_t> const prompt_{5, 6, 7};
  std::string folder_;
  TgiConfig config_ = small_config();
  TgiExecutor* executor_ = nullptr;
  uint64_t last_id_ = 0;
};

#define EXPECT_HAS(text, part) EXPECT_NE((text).find(part), std::string::npos)

TEST_F(Abi, AnotherReleaseIsRefusedWithBothVersions) {
  setenv("STAND_IN_VERSION", "0.17.0", 1);
  auto refusal = create();
  unsetenv("STAND_IN_VERSION");
  EXPECT_HAS(refusal, "is 0.17.0, but the executor backend needs 1.");
  EXPECT_EQ(executor_, nullptr);
}

TEST_F(Abi, AConstructorThatThrowsIsAMessage) {
  config_.max_batch_size = 5;
  EXPECT_HAS(create(), "must not exceed engine max batch size");
  config_.kv_memory_fraction = 1;
  EXPECT_HAS(create(), "0 < f < 1");
}

TEST_F(Abi, ARequestThatThrowsIsAMessageAndHarmsNoOther) {
  ASSERT_EQ(create(), "");
  auto no_mass = greedy(prompt_);
  no_mass.sampling.temperature = 1;
  no_mass.sampling.top_p = 0;
  EXPECT_HAS(enqueue(no_mass), "topP");
  EXPECT_HAS(enqueue(greedy({})), "empty");
  EXPECT_HAS(enqueue(greedy(prompt_, 0)), "mMaxNewTokens");
  EXPECT_EQ(answer(greedy(prompt_)).tokens, (std::vector{5, 6, 7, 5}));
}

TEST_F(Abi, APromptIsScoredOnceFromLogitsOfEitherType) {
  std::vector<int32_t> const prompt{5, 6, 9};
  auto request = greedy(prompt);
  request.prompt_logprobs = true;
  ASSERT_EQ(create(), "");
  EXPECT_HAS(answer(request).error, "gather_context_logits");

  for (std::string type : {"float32", "float16"}) {
    ASSERT_STREQ(tgi_destroy(executor_), nullptr);
    auto json = R"({"vocab_size": 1024, "gather_context_logits": true, "logits_dtype": ")" + type;
    write("config.json", (json + "\"}").c_str());
    ASSERT_EQ(create(), "");
    request.top_n = type == "float16";
    auto scores = answer(request).prompt;
    ASSERT_EQ(std::ssize(scores), 2 * (1 + request.top_n));
    EXPECT_EQ(scores.front().token, 6);
    EXPECT_NEAR(scores.front().logprob, std::log(0.75), 0.01);
    EXPECT_NEAR(scores[scores.size() / 2].logprob, std::log(0.25 / 1023), 0.01);
    EXPECT_EQ(scores.back().token, request.top_n ? 7 : 9);
  }
}

TEST_F(Abi, AStopWordIsEmittedAndTheEndIdIsNot) {
  ASSERT_EQ(create(), "");
  std::vector<int32_t> stops{6};
  auto by_word = greedy(prompt_), by_id = greedy(prompt_);
  by_word.stop_tokens = slice(stops);
  by_id.end_id = 6;
  auto word = answer(by_word), id = answer(by_id);
  EXPECT_EQ(word.tokens, (std::vector{5, 6}));
  EXPECT_EQ(word.finish, TgiFinish::kStopToken);
  EXPECT_EQ(id.tokens, (std::vector{5}));
  EXPECT_EQ(id.finish, TgiFinish::kEndId);
}

TEST_F(Abi, LateErrorsAreOutputs) {
  ASSERT_EQ(create(), "");
  auto too_long = answer(greedy(std::vector(65, 1)));
  EXPECT_EQ(too_long.finish, TgiFinish::kFailed);
  EXPECT_HAS(too_long.error, "exceeds maximum input length");
  write("fault", "fail-once");
  EXPECT_EQ(answer(greedy(prompt_)).finish, TgiFinish::kForwardFailed);
  EXPECT_EQ(answer(greedy(prompt_)).finish, TgiFinish::kLength);
}

TEST_F(Abi, ARuleForTheLastStageIsGoneWithItsRequest) {
  config_.shared_folder = slice(folder_);
  ASSERT_EQ(create(), "");
  auto request = greedy(prompt_, 900000);
  request.sampling.presence_penalty = 1;
  EXPECT_EQ(enqueue(request), "");
  EXPECT_TRUE(std::filesystem::exists(folder_ + "/rule-77"));
  EXPECT_STREQ(tgi_cancel(executor_, last_id_), nullptr);
  EXPECT_EQ(collect(1)[77].finish, TgiFinish::kCancelled);
  EXPECT_FALSE(std::filesystem::exists(folder_ + "/rule-77"));
}

TEST_F(Abi, AWaitWithNothingToReadTimesOut) {
  ASSERT_EQ(create(), "");
  TgiStep step{};
  EXPECT_STREQ(tgi_await(executor_, 1, &step), nullptr);
  EXPECT_EQ(step.outputs.size, 0U);
  EXPECT_STREQ(tgi_cancel(executor_, 12345), nullptr);
}

TEST_F(Abi, OneThreadWaitsWhileAnotherEnqueuesAndCancels) {
  ASSERT_EQ(create(), "");
  constexpr uint64_t kRequests = 2000;
  std::thread feeder([&] {
    for (uint64_t id = 0; id < kRequests; ++id) {
      auto request = greedy(prompt_, id % 2 ? 900000 : 3);
      request.client_id = id;
      request.sampling.repetition_penalty = id % 3 ? 1 : 2;
      request.top_n = id % 50 == 0;
      EXPECT_EQ(enqueue(request), "");
      EXPECT_STREQ(id % 2 ? tgi_cancel(executor_, last_id_) : nullptr, nullptr);
    }
  });
  auto answers = collect(kRequests);
  feeder.join();
  for (uint64_t id = 0; id < kRequests; id += 2) {
    EXPECT_EQ(answers[id].tokens, prompt_);
    EXPECT_EQ(answers[id + 1].finish, TgiFinish::kCancelled);
  }
}

TEST_F(Abi, ALoraOutlivesItsUnloadingAndAMisshapenOneIsRefused) {
  write("config.json", R"({"vocab_size": 1024, "max_batch_size": 4, "max_lora_rank": 1})");
  config_.lora = {.max_loras = 1, .max_rank = 1, .modules = 2};
  ASSERT_EQ(create(), "");
  auto load = [&](std::vector<int32_t> rows, size_t bytes) {
    std::string weights(bytes, 0);
    TgiLora lora{7, slice(rows), slice(weights), true};
    return message(tgi_load_lora(executor_, &lora));
  };
  EXPECT_EQ(load({}, 8), "a LoRA adapter has no weights");
  EXPECT_EQ(load({1, 0, 1, 2, 0, 1}, 10), "a LoRA adapter's rows differ in length");
  ASSERT_EQ(load({1, 0, 1, 2, 0, 1}, 8), "");

  std::vector<int32_t> prompt{5};
  auto request = greedy(prompt);
  request.lora_id = 7;
  ASSERT_EQ(enqueue(request), "");
  std::thread([&] { EXPECT_STREQ(tgi_unload_lora(executor_, 7), nullptr); }).join();
  EXPECT_EQ(collect(1)[request.client_id].finish, TgiFinish::kLength);
  EXPECT_EQ(enqueue(request), "the request's adapter is not loaded");
}

}  // namespace
