// Applies penalties and biases, in place of the Executor's sampler. That keeps token counts by
// position in the batch, so under load one request is penalised for another's tokens. And it fails
// the whole batch on a bias if the vocabulary does not divide by the number of ranks.

#include <span>
#include <vector>

#include "logit_edits.h"
#include "translate.h"

namespace tgi {
namespace {

// It counts each sequence anew in every step, while the GPU is busy with the forward pass.
class LogitsProcessor {
 public:
  LogitsProcessor(LogitRules const& rules, int32_t vocab_size)
      : rules_(&rules), places_(static_cast<size_t>(vocab_size), kUnedited) {}

  void operator()(std::vector<tle::IdType> const&, std::vector<tle::Tensor>& logits,
                  std::vector<std::reference_wrapper<tle::BeamTokens const>> const& beams,
                  tle::StreamPtr const& stream,
                  std::vector<std::optional<tle::IdType>> const& client_ids) {
    edits_.clear();
    for (size_t row = 0; row < logits.size(); ++row) {
      if (auto rule = rules_->find(client_ids[row].value())) {
        plan(*rule, beams[row].get().front(), logits[row].getData());
      }
    }
    if (edits_.empty()) return;
    auto bytes = static_cast<int64_t>(edits_.size() * sizeof(LogitEdit));
    auto on_gpu = tle::Tensor::of(tle::DataType::kUINT8, edits_.data(), {bytes}).copyToGpu(stream);
    apply_edits(static_cast<LogitEdit const*>(on_gpu.getData()), edits_.size(),
                logits.front().getDataType() == tle::DataType::kFP16);
  }

 private:
  static constexpr size_t kUnedited = SIZE_MAX;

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

    auto const& penalties = rule.penalties;
    if (penalties.frequency != 0 || penalties.presence != 0) {
      for (auto token : tokens.subspan(static_cast<size_t>(penalties.prompt_length))) {
        edit(token).penalty += penalties.frequency;
      }
      for (auto& present : std::span(edits_).subspan(first)) present.penalty += penalties.presence;
    }
    if (penalties.repetition != 1) {
      for (auto token : tokens) edit(token).repetition_penalty = penalties.repetition;
    }
    for (auto [token, bias] : rule.bias) edit(token).bias += bias;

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
