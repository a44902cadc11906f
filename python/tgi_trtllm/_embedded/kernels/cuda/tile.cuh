// A matrix in shared memory, as wgmma reads it.
#pragma once

#include "cuda/types.cuh"

// Slabs that are 128 bytes wide, in whose rows the chunks are swizzled. It starts on 1,024 bytes.
template <int ROWS>
struct Tile {
  static constexpr int SLAB_BYTES = ROWS * 128;

  static DEVICE u32 offset(u32 row, u32 chunk) {
    return chunk / 8 * SLAB_BYTES + row * 128 + (chunk % 8 ^ row % 8) * 16;
  }

  // The descriptor of the `step`th 32 bytes of columns, for a product that sums over columns.
  static DEVICE u64 columns(u32 address, int step) {
    return describe(address, step / 4 * SLAB_BYTES + step % 4 * 32);
  }

  // The same for 16 rows, and a product that sums over rows.
  static DEVICE u64 rows(u32 address, int step) { return describe(address, step * 16 * 128); }

 private:
  static DEVICE u64 describe(u32 address, int offset) {
    constexpr u32 SWIZZLE_128 = 1 << 30, EIGHT_ROWS = 1024 / 16, NEXT_SLAB = SLAB_BYTES / 16;
    // In a cluster, the address also has the block's rank.
    u32 low = (address & 0x3ffff) / 16 + (NEXT_SLAB << 16) + offset / 16;
    return u64(SWIZZLE_128 | EIGHT_ROWS) << 32 | low;
  }
};
