// A model that repeats the prompt, as the synthetic backend does. Its engine file reads
// "echo [microseconds a pass takes]". An engine with draft tokens has all of them accepted.

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <thread>

#include "model.h"

namespace stand_in {
namespace {

class EchoModel : public Model {
 public:
  explicit EchoModel(Engine const& engine)
      : engine_(engine),
        pass_time_(std::atol(engine.source.c_str() + 4)),
        draws_(1 + engine.max_draft_len) {}

  void add(tle::IdType id, tle::Request const& request) override {
    sequences_.emplace(id, Sequence{&request, 0, 0});
  }

  void remove(tle::IdType id) override { sequences_.erase(id); }

  std::vector<Draw> forward() override {
    if (pass_time_.count() > 0) std::this_thread::sleep_for(pass_time_);
    std::vector<Draw> draws;
    draws.reserve(sequences_.size());
    for (auto& [id, sequence] : sequences_) {
      if (sequence.request->logitsPostProcessorName) process(id, *sequence.request);
      for (int32_t i = 0; i < draws_; ++i) {
        auto token = sequence.next();
        // A value of its own for each token, so that a shifted one shows.
        draws.push_back({id, token, -static_cast<float>(token) / 1024, 0});
      }
    }
    return draws;
  }

  // After token t, token t + 1 is three times as likely as all the others together.
  std::vector<float> context_logits(tle::IdType id) override {
    std::vector<float> logits;
    auto size = engine_.vocab_size;
    for (auto token : sequences_.at(id).request->inputTokenIds) {
      auto row = logits.insert(logits.end(), static_cast<size_t>(size), 0);
      row[(token + 1) % size] = std::log(3 * static_cast<float>(size - 1));
    }
    return logits;
  }

 private:
  // The result does not count. This lets the sanitizers watch the processor.
  void process(tle::IdType id, tle::Request const& request) const {
    std::vector<float> logits(static_cast<size_t>(engine_.vocab_size));
    process_logits(engine_, {{id, *request.clientId, {request.inputTokenIds}, logits.data()}});
  }

  struct Sequence {
    tle::Request const* request;
    size_t position;
    int32_t generated;

    bool allowed(int32_t token) const {
      if (token == request->endId && generated < request->samplingConfig.minTokens) return false;
      return std::ranges::none_of(request->badWords, [&](auto& word) { return word[0] == token; });
    }

    // Skips the tokens that may not be drawn.
    int32_t next() {
      auto const& prompt = request->inputTokenIds;
      auto token = prompt[position++ % prompt.size()];
      for (size_t tried = 1; tried < prompt.size() && !allowed(token); ++tried) {
        token = prompt[position++ % prompt.size()];
      }
      ++generated;
      return token;
    }
  };

  Engine const& engine_;
  std::chrono::microseconds pass_time_;
  int32_t draws_;
  std::map<tle::IdType, Sequence> sequences_;
};

}  // namespace

std::unique_ptr<Model> echo_model(Engine const& engine) {
  return std::make_unique<EchoModel>(engine);
}

}  // namespace stand_in
