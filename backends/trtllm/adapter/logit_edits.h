// The adapter's one kernel, which changes a few logits in each row.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tgi {

// In this order: add the bias, apply the repetition penalty, subtract the other penalties.
struct LogitEdit {
  void* row;
  int32_t token;
  float bias;
  float repetition_penalty;
  float penalty;
};

// `edits` is in GPU memory, and names no logit twice. The call waits for the GPU, before and after.
void apply_edits(LogitEdit const* edits, size_t count, bool half_precision);

}  // namespace tgi
