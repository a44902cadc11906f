// Each request's penalties and bias, on their way to the logits processor.
#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "abi.h"

namespace tgi {

struct Penalties {
  int32_t prompt_length;
  float repetition;
  float frequency;
  float presence;
};

struct LogitRule {
  Penalties penalties;
  std::vector<TgiBias> bias;
};

bool edits_logits(TgiRequest const& request);

// By client id, for any thread. With pipeline stages the last one samples, in another process, and
// a request can carry nothing of ours to it. So each rule is then also a file in a shared folder.
class LogitRules {
 public:
  explicit LogitRules(std::filesystem::path shared_folder) : folder_(std::move(shared_folder)) {}

  void add(TgiRequest const& request);
  void remove(uint64_t client_id);
  // Null once the request has ended.
  std::shared_ptr<LogitRule const> find(uint64_t client_id) const;

 private:
  std::filesystem::path file(uint64_t client_id) const;

  std::filesystem::path const folder_;
  mutable std::mutex mutex_;
  std::unordered_map<uint64_t, std::shared_ptr<LogitRule const>> rules_;
};

}  // namespace tgi
