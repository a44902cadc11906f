// Shares the contexts of a batch's decode tiles among the rows of a grid.
//
// Constants: PAGE_SIZE and WINDOW; MAX_TILES; and SHARES, into how many the contexts of all tiles
// are cut.
#pragma once

#include "cuda/helpers.cuh"

// A decode tile, and the pages that its queries see.
struct Context {
  int first_token, count, first_position;

  static DEVICE Context of(i64 const* tiles, i64 const* positions, int tile) {
    return {int(tiles[2 * tile]), int(tiles[2 * tile + 1]), int(positions[tiles[2 * tile]])};
  }

  DEVICE int oldest() const { return WINDOW ? larger(first_position + 1 - WINDOW, 0) : 0; }
  DEVICE int end() const { return first_position + count; }
  DEVICE int pages() const { return count ? ceil_div(end(), PAGE_SIZE) - oldest() / PAGE_SIZE : 0; }
};

struct Work {
  int tile, split, splits;
};

// Gives each tile splits in proportion to its context, and each row of the grid the next split.
// Rows that are left over have no `splits`.
DEVICE Work find_work(i64 const* tiles, i64 const* positions, int tile_count, int least_pages,
                      int most_splits) {
  constexpr int OWN = ceil_div(MAX_TILES, 32);
  int splits[OWN], pages = 0, own = 0;
#pragma unroll
  for (int index = 0; index < OWN; index++) {
    int tile = lane() * OWN + index;
    pages += splits[index] = tile < tile_count ? Context::of(tiles, positions, tile).pages() : 0;
  }
  pages = larger(__reduce_add_sync(ALL_LANES, pages), 1);
#pragma unroll
  for (int& size : splits) {
    own += size = smaller(smaller(larger(size * SHARES / pages, 1), most_splits),
                          ceil_div(size, least_pages));
  }
  int split = blockIdx.y - sum_of_earlier_lanes(own);
  Work found{};
#pragma unroll
  for (int index = 0; index < OWN; index++) {
    if (split >= 0 && split < splits[index]) found = {lane() * OWN + index, split, splits[index]};
    split -= splits[index];
  }
  auto from_finder = [](int value) { return __reduce_max_sync(ALL_LANES, value); };
  return {from_finder(found.tile), from_finder(found.split), from_finder(found.splits)};
}
