// Hopper's warpgroup MMA, for tiles that are swizzled by 128 bytes.
#pragma once

#include <array>

#include "cuda/ptx.cuh"

using Sixteen = std::array<float, 16>;

// The terms that go into one row or column of the result.
template <Type TYPE>
Sixteen tile_terms(u64 descriptor, int index, bool by_rows) {
  auto field = [&](int shift) { return (descriptor >> shift & 0x3fff) * 16; };
  u32 start = field(0), leading = field(16), stride = field(32);
  Sixteen terms;
  for (int k = 0; k < 16; k++) {
    u32 address =
        start + (by_rows ? index / 64 * leading + k / 8 * stride + k % 8 * 128 + index % 64 * 2
                         : index / 8 * stride + index % 8 * 128 + k * 2);
    terms[k] =
        unpack<TYPE>(load_aligned<u16>(shared_memory() + (address ^ (address >> 7 & 7) << 4)), 0);
  }
  return terms;
}

template <Type TYPE, int SUMS>
void add_products(float (&d)[SUMS], std::array<Sixteen, 2> rows, u64 b, bool by_rows) {
  for (int index = 0; index < SUMS; index++) {
    Sixteen column = tile_terms<TYPE>(b, index / 4 * 8 + threadIdx.x % 4 * 2 + index % 2, by_rows);
    for (int k = 0; k < 16; k++) d[index] += rows[index / 2 % 2][k] * column[k];
  }
}

template <Type TYPE, bool BY_ROWS, int SUMS>
void wgmma(float (&d)[SUMS], u32 const (&a)[4], u64 b, bool adds = true) {
  std::array<Sixteen, 2> rows;
  exchange({a[0], a[1], a[2], a[3]}, [&](auto posted) {
    for (int index = 0; index < 32; index++) {
      rows[index / 16][index % 16] =
          fragment_element<TYPE>(posted, threadIdx.x % 32 / 4 + index / 16 * 8, index % 16);
    }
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
