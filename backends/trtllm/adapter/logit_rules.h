// What each request asks of the logits processor, and what that leaves for its responses.
#pragma once

#include <atomic>
#include <deque>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "abi.h"
#include "distribution.h"

namespace tgi {

// From the thread that samples to the one that reads responses, an entry for each token.
class DistributionQueue {
 public:
  void push(Distribution distribution);
  std::optional<Distribution> pop();

 private:
  std::mutex mutex_;
  std::deque<Distribution> entries_;
};

// A bias that bans a token, unless a grammar allows nothing else.
constexpr float kBanned = -1e30F;

struct LogitRule {
  struct Options {
    TgiSampling sampling;
    int32_t prompt_length;
    int32_t top_n;
  } options;
  std::vector<TgiBias> bias;
  std::vector<int32_t> allowed_tokens;
  std::vector<int32_t> bad_words;
  DistributionQueue distributions;
};

bool needs_processor(TgiRequest const& request);

// By client id, for any thread. With pipeline stages the last one samples, in another process, and
// a request can carry nothing of ours to it. So each rule is then also a file in a shared folder,
// and no distribution comes back.
class LogitRules {
 public:
  explicit LogitRules(std::filesystem::path shared_folder) : folder_(std::move(shared_folder)) {}

  void add(TgiRequest const& request);
  void remove(uint64_t client_id);
  // Null once the request has ended.
  std::shared_ptr<LogitRule> find(uint64_t client_id) const;
  // These take no lock.
  bool any() const { return any_; }
  bool any_top_n() const { return with_top_n_ > 0; }

 private:
  std::filesystem::path file(uint64_t client_id) const;

  std::filesystem::path const folder_;
  mutable std::mutex mutex_;
  std::unordered_map<uint64_t, std::shared_ptr<LogitRule>> rules_;
  std::atomic<bool> any_ = false;
  std::atomic<int32_t> with_top_n_ = 0;
};

}  // namespace tgi
