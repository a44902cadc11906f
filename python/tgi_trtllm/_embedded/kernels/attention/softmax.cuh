// The online softmax over a tensor-core product's results. See online_softmax.py.
//
// Constants: DTYPE, FP8_CACHE, SOFTCAP and WINDOW.
#pragma once

#include "cuda/helpers.cuh"

// The GPU widens FP8 to float16 in one instruction, but not to bfloat16.
constexpr Type MATH = FP8_CACHE ? float16 : DTYPE;
constexpr float NO_SCORE = -1e30f;

// A thread has two rows, 8 apart, and two neighbouring columns of every eight. These count from
// its first.
DEVICE constexpr int row_of(int result) { return result / 2 % 2; }
DEVICE constexpr int column_of(int result) { return result / 4 * 8 + result % 2; }

struct Softmax {
  float scales[2];
  float highest[2] = {NO_SCORE, NO_SCORE};
  float total[2] = {};  // Of the thread's own columns, until `sum_totals`.
  float rescale[2];

  // Turns scores into weights. If they need a mask, the rows' queries are `ahead` of the first
  // column's key.
  template <int COUNT>
  DEVICE void update(float (&scores)[COUNT], bool masks, int const (&ahead)[2]) {
    if constexpr (SOFTCAP > 0)
#pragma unroll
      for (int index = 0; index < COUNT; index++) {
        float factor = 2 * scales[row_of(index)] / fmaxf(SOFTCAP, 1e-9f);
        scores[index] = 2 * sigmoid(scores[index] * factor) - 1;
      }
    if (masks) {
#pragma unroll
      for (int index = 0; index < COUNT; index++) {
        int distance = ahead[row_of(index)] - column_of(index);
        if (distance < 0 || (WINDOW && distance >= WINDOW))
          scores[index] = -__uint_as_float(0x7f800000);
      }
    }
    auto factor = [&](int row) { return (SOFTCAP > 0 ? SOFTCAP : scales[row]) * LOG2_E; };
    float top[2][2] = {{scores[0], scores[1]}, {scores[2], scores[3]}};
#pragma unroll
    for (int index = 4; index < COUNT; index++)
      top[row_of(index)][index % 2] = fmaxf(top[row_of(index)][index % 2], scores[index]);
#pragma unroll
    for (int row = 0; row < 2; row++) {
      float best = fmaxf(top[row][0], top[row][1]);
#pragma unroll
      for (int other = 1; other < 4; other *= 2)
        best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, other));
      best = fmaxf(highest[row], best * factor(row));
      rescale[row] = fast_exp2(highest[row] - best);
      highest[row] = best;
      total[row] *= rescale[row];
    }
#pragma unroll
    for (int index = 0; index < COUNT; index++) {
      scores[index] = fast_exp2(scores[index] * factor(row_of(index)) - highest[row_of(index)]);
      total[row_of(index)] += scores[index];
    }
  }

  // Brings earlier sums to the last update's highest scores. Deep in a context, those seldom
  // change.
  template <int COUNT>
  DEVICE void correct(float (&output)[COUNT]) const {
    if (__any_sync(ALL_LANES, rescale[0] != 1 || rescale[1] != 1))
#pragma unroll
      for (int index = 0; index < COUNT; index++) output[index] *= rescale[row_of(index)];
  }

  DEVICE void sum_totals() {
#pragma unroll
    for (float& sum : total)
#pragma unroll
      for (int other = 1; other < 4; other *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, other);
  }
};
