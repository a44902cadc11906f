#include "logit_rules.h"

#include <fstream>
#include <stdexcept>
#include <string>

namespace tgi {
namespace {

void write_rule(std::filesystem::path const& path, LogitRule const& rule) {
  std::ofstream file(path, std::ios::binary);
  file.write(reinterpret_cast<char const*>(&rule.penalties), sizeof rule.penalties);
  file.write(reinterpret_cast<char const*>(rule.bias.data()),
             static_cast<std::streamsize>(rule.bias.size() * sizeof(TgiBias)));
  if (!file.flush()) throw std::runtime_error("cannot write " + path.string());
}

std::shared_ptr<LogitRule const> read_rule(std::filesystem::path const& path) {
  std::ifstream file(path, std::ios::binary);
  LogitRule rule{};
  if (!file.read(reinterpret_cast<char*>(&rule.penalties), sizeof rule.penalties)) return nullptr;
  for (TgiBias entry; file.read(reinterpret_cast<char*>(&entry), sizeof entry);) {
    rule.bias.push_back(entry);
  }
  return std::make_shared<LogitRule const>(std::move(rule));
}

}  // namespace

bool edits_logits(TgiRequest const& request) {
  auto const& sampling = request.sampling;
  return request.logit_bias.size > 0 || sampling.repetition_penalty != 1 ||
         sampling.frequency_penalty != 0 || sampling.presence_penalty != 0;
}

void LogitRules::add(TgiRequest const& request) {
  auto const& sampling = request.sampling;
  auto rule = std::make_shared<LogitRule const>(
      LogitRule{{request.prompt_length, sampling.repetition_penalty, sampling.frequency_penalty,
                 sampling.presence_penalty},
                {request.logit_bias.begin(), request.logit_bias.end()}});
  if (!folder_.empty()) write_rule(file(request.client_id), *rule);
  std::scoped_lock lock(mutex_);
  rules_[request.client_id] = std::move(rule);
}

void LogitRules::remove(uint64_t client_id) {
  if (std::scoped_lock lock(mutex_); !rules_.erase(client_id)) return;
  std::error_code ignored;
  if (!folder_.empty()) std::filesystem::remove(file(client_id), ignored);
}

std::shared_ptr<LogitRule const> LogitRules::find(uint64_t client_id) const {
  if (!folder_.empty()) return read_rule(file(client_id));
  std::scoped_lock lock(mutex_);
  auto found = rules_.find(client_id);
  return found == rules_.end() ? nullptr : found->second;
}

std::filesystem::path LogitRules::file(uint64_t client_id) const {
  return folder_ / ("rule-" + std::to_string(client_id));
}

}  // namespace tgi
