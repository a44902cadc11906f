#include <cmath>
#include <list>
#include <stdexcept>
#include <string>

#include "translate.h"

namespace tgi {
namespace {

// The Executor checks no token id, and one out of range reads or writes past a GPU buffer.
void check_token(int32_t token, int32_t vocab_size) {
  if (token < 0 || token >= vocab_size) {
    throw std::invalid_argument("token id " + std::to_string(token) +
                                " is outside the vocabulary of " + std::to_string(vocab_size));
  }
}

tle::VecTokens checked(TgiTokens tokens, int32_t vocab_size) {
  for (auto token : tokens) check_token(token, vocab_size);
  return {tokens.begin(), tokens.end()};
}

float finite(float value, char const* name) {
  if (!std::isfinite(value)) throw std::invalid_argument(std::string(name) + " must be finite");
  return value;
}

std::list<tle::VecTokens> one_word_each(TgiTokens tokens, int32_t vocab_size) {
  std::list<tle::VecTokens> words;
  for (auto token : checked(tokens, vocab_size)) words.push_back({token});
  return words;
}

tle::SamplingConfig sampling_config(TgiRequest const& request) {
  auto const& sampling = request.sampling;
  tle::SamplingConfig config(/*beamWidth=*/1);
  if (sampling.temperature == 0) {
    // The Executor reads a temperature of 0 as 1.
    config.setTopK(1);
  } else {
    config.setTemperature(finite(sampling.temperature, "temperature"));
    // Even at 1: with neither top-k nor top-p the Executor is greedy at any temperature.
    config.setTopP(1);
    if (!is_typical(sampling)) {  // Otherwise the logits processor has applied the filters.
      config.setTopP(sampling.top_p);
      if (sampling.top_k > 0) config.setTopK(sampling.top_k);
      if (sampling.min_p > 0) config.setMinP(sampling.min_p);
    }
    config.setSeed(sampling.seed);
  }
  // Even at 0: the default is 1.
  config.setMinTokens(request.min_new_tokens);
  return config;
}

void check_logit_rule(TgiRequest const& request, int32_t vocab_size) {
  finite(request.sampling.repetition_penalty, "repetition_penalty");
  finite(request.sampling.frequency_penalty, "frequency_penalty");
  finite(request.sampling.presence_penalty, "presence_penalty");
  for (auto token : request.allowed_tokens) check_token(token, vocab_size);
  for (auto token : request.bad_words) {
    if (token != -1) check_token(token, vocab_size);
  }
  for (auto [token, bias] : request.logit_bias) {
    check_token(token, vocab_size);
    finite(bias, "logit_bias");
  }
}

tle::GuidedDecodingParams guide(TgiRequest const& request) {
  using Type = tle::GuidedDecodingParams::GuideType;
  auto type = Type::kJSON_SCHEMA;
  if (request.grammar_kind == TgiGrammar::kRegex) type = Type::kREGEX;
  if (request.grammar_kind == TgiGrammar::kEbnf) type = Type::kEBNF_GRAMMAR;
  return tle::GuidedDecodingParams(type,
                                   std::string(request.grammar.begin(), request.grammar.end()));
}

// The Executor's run from 0 to 1, and the highest goes first. Ours stay apart up to about 50,000.
float executor_priority(int64_t priority) {
  auto value = static_cast<double>(priority);
  return static_cast<float>(0.5 - 0.5 * value / (std::abs(value) + 1024));
}

}  // namespace

tle::Request to_request(TgiRequest const& request, int32_t vocab_size) {
  tle::OutputConfig output;
  // Only on demand: every response then carries all the values so far.
  output.returnLogProbs = request.logprobs && request.top_n == 0;
  output.returnContextLogits = request.prompt_logprobs;
  output.returnPerfMetrics = true;

  tle::Request result(checked(request.tokens, vocab_size), request.max_new_tokens,
                      /*streaming=*/true, sampling_config(request), output);
  result.setClientId(request.client_id);
  if (request.end_id >= 0) result.setEndId(request.end_id);
  if (request.stop_tokens.size > 0) {
    result.setStopWords(one_word_each(request.stop_tokens, vocab_size));
  }
  if (request.banned_tokens.size > 0) {
    result.setBadWords(one_word_each(request.banned_tokens, vocab_size));
  }
  if (needs_processor(request)) {
    check_logit_rule(request, vocab_size);
    result.setLogitsPostProcessorName(tle::Request::kBatchedPostProcessorName);
  }
  if (request.grammar_kind != TgiGrammar::kNone) result.setGuidedDecodingParams(guide(request));
  if (request.cache_salt != 0) result.setCacheSaltID(request.cache_salt);
  if (request.priority != 0) result.setPriority(executor_priority(request.priority));
  return result;
}

}  // namespace tgi
