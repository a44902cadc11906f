#include "logit_rules.h"

#include <fstream>
#include <stdexcept>
#include <string>

namespace tgi {
namespace {

template <typename T>
void write_list(std::ostream& file, std::vector<T> const& items) {
  auto bytes = static_cast<std::streamsize>(items.size() * sizeof(T));
  file.write(reinterpret_cast<char const*>(&bytes), sizeof bytes);
  file.write(reinterpret_cast<char const*>(items.data()), bytes);
}

template <typename T>
void read_list(std::istream& file, std::vector<T>& items) {
  std::streamsize bytes = 0;
  file.read(reinterpret_cast<char*>(&bytes), sizeof bytes);
  items.resize(static_cast<size_t>(bytes) / sizeof(T));
  file.read(reinterpret_cast<char*>(items.data()), bytes);
}

void write_rule(std::filesystem::path const& path, LogitRule const& rule) {
  std::ofstream file(path, std::ios::binary);
  file.write(reinterpret_cast<char const*>(&rule.options), sizeof rule.options);
  write_list(file, rule.bias);
  write_list(file, rule.allowed_tokens);
  write_list(file, rule.bad_words);
  if (!file.flush()) throw std::runtime_error("cannot write " + path.string());
}

std::shared_ptr<LogitRule> read_rule(std::filesystem::path const& path) {
  std::ifstream file(path, std::ios::binary);
  auto rule = std::make_shared<LogitRule>();
  file.read(reinterpret_cast<char*>(&rule->options), sizeof rule->options);
  read_list(file, rule->bias);
  read_list(file, rule->allowed_tokens);
  read_list(file, rule->bad_words);
  return file ? rule : nullptr;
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
  return request.logit_bias.size + request.allowed_tokens.size + request.bad_words.size > 0 ||
         request.top_n > 0 || is_typical(sampling) || sampling.repetition_penalty != 1 ||
         sampling.frequency_penalty != 0 || sampling.presence_penalty != 0;
}

void LogitRules::add(TgiRequest const& request) {
  auto rule = std::make_shared<LogitRule>();
  rule->options = {request.sampling, request.prompt_length, request.top_n};
  rule->bias.assign(request.logit_bias.begin(), request.logit_bias.end());
  rule->allowed_tokens.assign(request.allowed_tokens.begin(), request.allowed_tokens.end());
  rule->bad_words.assign(request.bad_words.begin(), request.bad_words.end());
  // The Executor bans them only later, when they may be all that is left.
  if (is_typical(request.sampling)) {
    for (auto token : request.banned_tokens) rule->bias.push_back({token, kBanned});
  }
  if (!folder_.empty()) write_rule(file(request.client_id), *rule);
  std::scoped_lock lock(mutex_);
  with_top_n_ += request.top_n > 0;
  rules_[request.client_id] = std::move(rule);
  any_ = true;
}

void LogitRules::remove(uint64_t client_id) {
  std::unique_lock lock(mutex_);
  auto entry = rules_.extract(client_id);
  any_ = !rules_.empty();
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
