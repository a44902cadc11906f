// Hopper's warpgroup MMA, for tiles that are swizzled by 128 bytes.
#pragma once

#include <array>

#include "cuda/ptx.cuh"

template <Type TYPE>
using Terms = std::array<float, 8 * PACKED<TYPE>>;

// The terms that go into one row or column of the result.
template <Type TYPE>
Terms<TYPE> tile_terms(u64 descriptor, int index, bool by_rows) {
  auto field = [&](int shift) { return (descriptor >> shift & 0x3fff) * 16; };
  u32 start = field(0), leading = field(16), stride = field(32);
  Terms<TYPE> terms;
  constexpr int BYTES = 4 / PACKED<TYPE>;
  for (int k = 0; k < terms.size(); k++) {
    u32 address =
        start + (by_rows ? index / 64 * leading + k / 8 * stride + k % 8 * 128 + index % 64 * 2
                         : index / 8 * stride + index % 8 * 128 + k * BYTES);
    terms[k] =
        element<TYPE>(load_early<BYTES>(shared_memory() + (address ^ (address >> 7 & 7) << 4)), 0);
  }
  return terms;
}

template <Type TYPE, int SUMS>
void add_products(float (&d)[SUMS], std::array<Terms<TYPE>, 2> rows, u64 b, bool by_rows) {
  for (int index = 0; index < SUMS; index++) {
    Terms<TYPE> column =
        tile_terms<TYPE>(b, index / 4 * 8 + threadIdx.x % 4 * 2 + index % 2, by_rows);
    for (int k = 0; k < column.size(); k++) d[index] += rows[index / 2 % 2][k] * column[k];
  }
}

template <Type TYPE, bool BY_ROWS, int SUMS>
void wgmma(float (&d)[SUMS], u32 const (&a)[4], u64 b, bool adds = true) {
  std::array<Terms<TYPE>, 2> rows;
  exchange({a[0], a[1], a[2], a[3]}, [&](auto posted) {
    for (int half = 0; half < 2; half++)
      for (int k = 0; k < rows[half].size(); k++)
        rows[half][k] = fragment_element<TYPE>(posted, threadIdx.x % 32 / 4 + half * 8, k);
  });
  current->wgmmas.open.push_back([=, &d] {
    if (!adds) std::fill_n(d, SUMS, 0);
    add_products<TYPE>(d, rows, b, BY_ROWS);
  });
}

template <Type TYPE, int SUMS>
void wgmma(float (&d)[SUMS], u64 a, u64 b, bool adds) {
  current->wgmmas.open.push_back([=, &d] {
    int row = threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4;
    if (!adds) std::fill_n(d, SUMS, 0);
    add_products<TYPE>(d, {tile_terms<TYPE>(a, row, false), tile_terms<TYPE>(a, row + 8, false)}, b,
                       false);
  });
}
