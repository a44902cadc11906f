#include "logit_rules.h"

#include <fstream>
#include <stdexcept>
#include <string>

namespace tgi {
namespace {

constexpr float kBanned = -1e30F;

void write_rule(std::filesystem::path const& path, LogitRule const& rule) {
  std::ofstream file(path, std::ios::binary);
  file.write(reinterpret_cast<char const*>(&rule.options), sizeof rule.options);
  file.write(reinterpret_cast<char const*>(rule.bias.data()),
             static_cast<std::streamsize>(rule.bias.size() * sizeof(TgiBias)));
  if (!file.flush()) throw std::runtime_error("cannot write " + path.string());
}

std::shared_ptr<LogitRule> read_rule(std::filesystem::path const& path) {
  std::ifstream file(path, std::ios::binary);
  auto rule = std::make_shared<LogitRule>();
  if (!file.read(reinterpret_cast<char*>(&rule->options), sizeof rule->options)) return nullptr;
  for (TgiBias entry; file.read(reinterpret_cast<char*>(&entry), sizeof entry);) {
    rule->bias.push_back(entry);
  }
  return rule;
}

}  // namespace

void DistributionQueue::push(Distribution distribution) {
  std::scoped_lock lock(mutex_);
  entries_.push_back(std::move(distribution));
}

std::optional<Distribution> DistributionQueue::pop() {
  std::scoped_lock lock(mutex_);
  if (entries_.empty()) return std::nullopt;
  auto oldest = std::move(entries_.front());
  entries_.pop_front();
  return oldest;
}

bool needs_processor(TgiRequest const& request) {
  auto const& sampling = request.sampling;
  return request.logit_bias.size > 0 || request.top_n > 0 || is_typical(sampling) ||
         sampling.repetition_penalty != 1 || sampling.frequency_penalty != 0 ||
         sampling.presence_penalty != 0;
}

void LogitRules::add(TgiRequest const& request) {
  auto rule = std::make_shared<LogitRule>();
  rule->options = {request.sampling, request.prompt_length, request.top_n};
  rule->bias.assign(request.logit_bias.begin(), request.logit_bias.end());
  // The Executor bans them only later, when they may be all that is left.
  if (is_typical(request.sampling)) {
    for (auto token : request.banned_tokens) rule->bias.push_back({token, kBanned});
  }
  if (!folder_.empty()) write_rule(file(request.client_id), *rule);
  std::scoped_lock lock(mutex_);
  with_top_n_ += request.top_n > 0;
  rules_[request.client_id] = std::move(rule);
}

void LogitRules::remove(uint64_t client_id) {
  std::unique_lock lock(mutex_);
  auto entry = rules_.extract(client_id);
  lock.unlock();
  if (!entry) return;
  with_top_n_ -= entry.mapped()->options.top_n > 0;
  std::error_code ignored;
  if (!folder_.empty()) std::filesystem::remove(file(client_id), ignored);
}

std::shared_ptr<LogitRule> LogitRules::find(uint64_t client_id) const {
  if (!folder_.empty()) return read_rule(file(client_id));
  std::scoped_lock lock(mutex_);
  auto found = rules_.find(client_id);
  return found == rules_.end() ? nullptr : found->second;
}

std::filesystem::path LogitRules::file(uint64_t client_id) const {
  return folder_ / ("rule-" + std::to_string(client_id));
}

}  // namespace tgi
