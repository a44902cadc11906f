#include "abi.h"

#include <tensorrt_llm/plugins/api/tllmPlugin.h>

#include <chrono>
#include <cstdio>
#include <deque>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "loras.h"
#include "prompt_scores.h"
#include "translate.h"

namespace tle = tgi::tle;

struct TgiExecutor {
  explicit TgiExecutor(TgiConfig const& config)
      : rules(std::string(config.shared_folder.begin(), config.shared_folder.end())),
        prompts(config.vocab_size),
        executor(std::string(config.engine_folder.begin(), config.engine_folder.end()),
                 tle::ModelType::kDECODER_ONLY, tgi::to_config(config, rules)),
        vocab_size(config.vocab_size) {}

  tgi::LogitRules rules;
  tgi::Loras loras;
  tgi::PromptScorer prompts;
  tle::Executor executor;
  int32_t const vocab_size;

  // The last step, which only the awaiting thread touches.
  std::vector<tle::Response> responses;
  std::vector<TgiOutput> outputs;
  std::deque<tgi::Scores> scores;
  std::deque<std::vector<TgiScore>> prompt_scores;
  TgiStats stats{};
};

namespace {

// A fixed buffer, so that reporting a failed allocation allocates nothing.
char const* keep(char const* message) noexcept {
  thread_local char kept[4096];
  std::snprintf(kept, sizeof kept, "%s", message);
  return kept;
}

template <typename Call>
char const* guarded(Call call) noexcept {
  try {
    call();
    return nullptr;
  } catch (std::exception const& error) {
    return keep(error.what());
  } catch (...) {
    return "TensorRT-LLM threw something that is not a std::exception";
  }
}

// Before any other call: another release lays out the same classes differently.
void check_version() {
  std::string found = tle::version();
  if (found != PINNED_VERSION) {
    throw std::runtime_error("the installed TensorRT-LLM is " + found +
                             ", but the executor backend needs " PINNED_VERSION
                             ". Use this project's image, or serve a checkpoint with "
                             "--backend llmapi");
  }
}

void score_prompt(TgiExecutor& self, tle::Response const& response, TgiOutput& output) {
  if (output.tokens.size > 0 || output.finish == TgiFinish::kEndId) {
    if (auto const& logits = response.getResult().contextLogits) {
      auto& scores = self.prompt_scores.emplace_back(self.prompts.take(output.client_id, *logits));
      output.prompt = {scores.data(), scores.size()};
    }
  } else if (output.finish != TgiFinish::kNotFinished) {
    self.prompts.remove(output.client_id);
  }
}

// Adds the scores that we work out ourselves, and forgets the requests that have ended.
void follow_up(TgiExecutor& self) {
  for (size_t index = 0; index < self.outputs.size(); ++index) {
    auto& output = self.outputs[index];
    auto rule = self.rules.any_top_n() ? self.rules.find(output.client_id) : nullptr;
    if (rule && rule->options.top_n > 0) {
      tgi::add_scores(output, rule->distributions, self.scores.emplace_back());
    }
    if (self.prompts.any()) score_prompt(self, self.responses[index], output);
    if (output.finish != TgiFinish::kNotFinished) self.rules.remove(output.client_id);
  }
}

}  // namespace

uint32_t tgi_abi_version() noexcept { return TGI_ABI_VERSION; }

char const* tgi_create(TgiConfig const* config, TgiExecutor** executor) noexcept {
  return guarded([&] {
    check_version();
    if (!initTrtLlmPlugins()) throw std::runtime_error("TensorRT-LLM's plugins did not register");
    *executor = new TgiExecutor(*config);
  });
}

char const* tgi_load_lora(TgiExecutor* self, TgiLora const* lora) noexcept {
  return guarded([&] { self->loras.add(*lora); });
}

char const* tgi_unload_lora(TgiExecutor* self, uint64_t id) noexcept {
  return guarded([&] { self->loras.remove(id); });
}

char const* tgi_enqueue(TgiExecutor* self, TgiRequest const* request,
                        uint64_t* executor_id) noexcept {
  return guarded([&] {
    auto translated = tgi::to_request(*request, self->vocab_size);
    if (request->lora_id != 0) translated.setLoraConfig(self->loras.find(request->lora_id));
    if (tgi::needs_processor(*request)) self->rules.add(*request);
    if (request->prompt_logprobs) self->prompts.add(*request);
    try {
      *executor_id = self->executor.enqueueRequest(translated);
    } catch (...) {
      self->rules.remove(request->client_id);
      self->prompts.remove(request->client_id);
      throw;
    }
  });
}

char const* tgi_cancel(TgiExecutor* self, uint64_t executor_id) noexcept {
  return guarded([&] { self->executor.cancelRequest(executor_id); });
}

char const* tgi_await(TgiExecutor* self, uint32_t timeout_ms, TgiStep* step) noexcept {
  return guarded([&] {
    // Freed before the wait, while the GPU is busy, and not between it and the new tokens.
    self->outputs.clear();
    self->responses.clear();
    self->scores.clear();
    self->prompt_scores.clear();
    self->responses = self->executor.awaitResponses(std::chrono::milliseconds(timeout_ms));
    for (auto const& response : self->responses) self->outputs.push_back(tgi::to_output(response));
    if (self->rules.any() || self->prompts.any()) follow_up(*self);
    tgi::update_stats(self->stats, self->executor.getLatestIterationStats());
    *step = {{self->outputs.data(), self->outputs.size()}, self->stats};
  });
}

char const* tgi_destroy(TgiExecutor* self) noexcept {
  return guarded([&] {
    std::unique_ptr<TgiExecutor> owned(self);
    // The destructor would do it too, but a throw there ends the process.
    owned->executor.shutdown();
  });
}
