// What several kernels build from the instructions.
#pragma once

#include "cuda/ptx.cuh"

DEVICE int lane() { return threadIdx.x % 32; }
// In an MMA, the four members of a quad share a row of the left operand and a column of the right.
DEVICE int quad() { return threadIdx.x % 32 / 4; }
DEVICE int member() { return threadIdx.x % 4; }

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(-LOG2_E * x)); }

template <Type TYPE>
DEVICE u64 pack_four(Four four) {
  return u64(pack<TYPE>(four.value[2], four.value[3])) << 32 |
         pack<TYPE>(four.value[0], four.value[1]);
}

DEVICE int sum_of_earlier_lanes(int own) {
  int sum = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    int earlier = __shfl_up_sync(ALL_LANES, sum, distance);
    if (lane() >= distance) sum += earlier;
  }
  return sum - own;
}
