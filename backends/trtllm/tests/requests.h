#pragma once

#include <string_view>
#include <vector>

#include "abi.h"

constexpr int32_t kVocabSize = 1024;

template <typename Container>
auto slice(Container const& items) {
  return TgiSlice<typename Container::value_type>{items.data(), items.size()};
}

inline std::string_view text(TgiText slice) { return {slice.begin(), slice.end()}; }

// With no option set. It borrows the prompt.
inline TgiRequest greedy(std::vector<int32_t> const& prompt, int32_t max_new_tokens = 4) {
  TgiRequest request{};
  request.client_id = 77;
  request.tokens = slice(prompt);
  request.prompt_length = static_cast<int32_t>(prompt.size());
  request.max_new_tokens = max_new_tokens;
  request.end_id = -1;
  request.sampling.top_p = 1;
  request.sampling.repetition_penalty = 1;
  return request;
}

inline TgiConfig small_config() {
  TgiConfig config{};
  config.vocab_size = kVocabSize;
  config.max_batch_size = 4;
  config.max_num_tokens = 64;
  return config;
}
