// Applies penalties and biases, in place of the Executor's sampler. That keeps token counts by
// position in the batch, so under load one request is penalised for another's tokens. And it fails
// the whole batch on a bias if the vocabulary does not divide by the number of ranks.
// It lacks typical-p, allowed tokens and top log probabilities, and its bad words reach back into
// the prompt.

#include <cuda_fp16.h>

#include <algorithm>
#include <span>
#include <vector>

#include "logit_edits.h"
#include "translate.h"

namespace tgi {
namespace {

// The row without its padding. A copy to pageable memory waits for the stream.
std::vector<float> download(tle::Tensor const& row, size_t size, tle::StreamPtr const& stream) {
  auto copy = row.copyToCpu(stream);
  auto widen = [&](auto const* values) { return std::vector<float>(values, values + size); };
  return row.getDataType() == tle::DataType::kFP16
             ? widen(static_cast<__half const*>(copy.getData()))
             : widen(static_cast<float const*>(copy.getData()));
}

void upload(std::vector<float> const& values, tle::Tensor& row, tle::StreamPtr const& stream) {
  auto copy = row.copyToCpu(stream);
  if (row.getDataType() == tle::DataType::kFP16) {
    std::ranges::copy(values, static_cast<__half*>(copy.getData()));
  } else {
    std::ranges::copy(values, static_cast<float*>(copy.getData()));
  }
  row.setFrom(copy, stream);
}

// It counts each sequence anew in every step, while the GPU is busy with the forward pass.
class LogitsProcessor {
 public:
  LogitsProcessor(LogitRules const& rules, int32_t vocab_size)
      : rules_(&rules), places_(static_cast<size_t>(vocab_size), kUnedited) {}

  void operator()(std::vector<tle::IdType> const&, std::vector<tle::Tensor>& logits,
                  std::vector<std::reference_wrapper<tle::BeamTokens const>> const& beams,
                  tle::StreamPtr const& stream,
                  std::vector<std::optional<tle::IdType>> const& client_ids) {
    std::vector<std::pair<tle::Tensor*, std::shared_ptr<LogitRule>>> rows;
    edits_.clear();
    for (size_t row = 0; row < logits.size(); ++row) {
      if (auto rule = rules_->find(client_ids[row].value())) {
        plan(*rule, beams[row].get().front(), logits[row].getData());
        rows.emplace_back(&logits[row], std::move(rule));
      }
    }
    for (auto const& [row, rule] : rows) {
      if (auto top_n = static_cast<size_t>(rule->options.top_n)) {
        rule->distributions.push({download(*row, places_.size(), stream), top_n});
      }
    }
    if (!edits_.empty()) apply(logits.front().getDataType(), stream);
    for (auto const& [row, rule] : rows) {
      auto const& sampling = rule->options.sampling;
      if (rule->allowed_tokens.empty() && !is_typical(sampling)) continue;
      auto values = download(*row, places_.size(), stream);
      if (!rule->allowed_tokens.empty()) keep_only(values, rule->allowed_tokens);
      if (is_typical(sampling)) keep_typical(values, sampling);
      upload(values, *row, stream);
    }
  }

 private:
  static constexpr size_t kUnedited = SIZE_MAX;

  void apply(tle::DataType type, tle::StreamPtr const& stream) {
    auto bytes = static_cast<int64_t>(edits_.size() * sizeof(LogitEdit));
    auto on_gpu = tle::Tensor::of(tle::DataType::kUINT8, edits_.data(), {bytes}).copyToGpu(stream);
    apply_edits(static_cast<LogitEdit const*>(on_gpu.getData()), edits_.size(),
                type == tle::DataType::kFP16);
  }

  void plan(LogitRule const& rule, std::span<int32_t const> tokens, void* row) {
    auto first = edits_.size();
    auto edit = [&](int32_t token) -> LogitEdit& {
      auto& place = places_.at(static_cast<size_t>(token));
      if (place == kUnedited) {
        place = edits_.size();
        edits_.push_back({row, token, 0, 1, 0});
      }
      return edits_[place];
    };

    auto const& sampling = rule.options.sampling;
    auto answer = tokens.subspan(static_cast<size_t>(rule.options.prompt_length));
    if (sampling.frequency_penalty != 0 || sampling.presence_penalty != 0) {
      for (auto token : answer) {
        edit(token).penalty += sampling.frequency_penalty;
      }
      for (auto& seen : std::span(edits_).subspan(first)) seen.penalty += sampling.presence_penalty;
    }
    if (sampling.repetition_penalty != 1) {
      for (auto token : tokens) edit(token).repetition_penalty = sampling.repetition_penalty;
    }
    for (auto [token, bias] : rule.bias) edit(token).bias += bias;
    for (std::span words = rule.bad_words; !words.empty();) {
      std::span word(words.begin(), std::ranges::find(words, -1));
      auto start = word.first(word.size() - 1);
      if (start.size() <= answer.size() && std::ranges::equal(start, answer.last(start.size()))) {
        edit(word.back()).bias = kBanned;
      }
      words = words.subspan(word.size() + 1);
    }

    for (auto const& done : std::span(edits_).subspan(first)) {
      places_[static_cast<size_t>(done.token)] = kUnedited;
    }
  }

  LogitRules const* rules_;
  std::vector<LogitEdit> edits_;
  std::vector<size_t> places_;  // Each token's in `edits_`, for the row that is being planned.
};

}  // namespace

tle::LogitsPostProcessorConfig logits_processor(LogitRules const& rules, int32_t vocab_size) {
  tle::LogitsPostProcessorConfig config;
  config.setProcessorBatched(LogitsProcessor(rules, vocab_size));
  // One rank of a stage runs it, and sends its tokens to the others.
  config.setReplicate(false);
  return config;
}

}  // namespace tgi
