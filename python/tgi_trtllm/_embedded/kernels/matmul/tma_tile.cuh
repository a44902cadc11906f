// A tile of the persistent GEMMs for Hopper. The first warpgroup fills rings of weights and of
// inputs, and each of the others multiplies 64 rows of the weight. The weight is wgmma's left
// operand, so that it can be widened in registers, and so that a tile can be as wide as suits its
// tokens. A kernel's `Shared` has the `weights` and the `inputs`, and a ring for each.
//
// Constants: those of weight.cuh, and the blocks that are RESIDENT on a multiprocessor.
#pragma once

#include "cuda/helpers.cuh"
#include "cuda/ring.cuh"
#include "cuda/tile.cuh"
#include "cuda/wgmma.cuh"
#include "matmul/weight.cuh"

constexpr int CONSUMERS = THREADS / WARPGROUP - 1, CONSUMER_WARPS = CONSUMERS * WARPGROUP / 32;
constexpr int ROWS = 64 * CONSUMERS, OWN_COLUMNS = 64 / HALVES, RESULT_BYTES = 2 * OWN_COLUMNS;
constexpr Type OPERAND = ENCODING == w8a8 ? float8_e4m3fn : DTYPE;
// A slab is 128 bytes of each row. One of narrower weights lasts for several of the inputs.
constexpr int SLAB_INPUTS = 8 * CHUNK_VALUES, SLABS = ceil_div(INPUTS, SLAB_INPUTS);
constexpr int STAGES = IS_WIDENED ? 16 / BITS : 1;
constexpr bool HAS_ROOM = RESIDENT * CONSUMERS == 2;
constexpr int OWN_BARRIER = 1;
using Weights = Tile<ROWS>;

// Calls `fill` with each of the first warpgroup's warps, and `consume` with each other warpgroup.
template <class Fill, class Consume>
DEVICE void take_roles(Fill fill, Consume consume) {
  int const warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), group = warp / (WARPGROUP / 32);
  if (group == 0) {
    give_up_registers<HAS_ROOM ? 40 : 32>();
    fill(warp);
  } else {
    take_registers<HAS_ROOM ? 232 : RESIDENT == 1 ? 160 : 104>();
    consume(group - 1);
  }
}

// With a GLU, eight gates and their eight ups take turns, so that a thread gets one of each.
template <class Shared>
DEVICE void copy_slab(Shared& shared, TensorMap const& values, u32 item, int expert, int row_tile,
                      int slab) {
  u32 const slot = shared_address(shared.weights[shared.weight_ring.claim(item)]);
  if (lane()) return;
  shared.weight_ring.publish(item, ROWS * 128);
  int const eights = expert * (HALVES * OUTPUTS / 8) + row_tile * (ROWS / HALVES / 8);
  copy_box(slot, values, {slab * 128, 0, 0, eights}, shared.weight_ring.full(item));
}

// One of a thread's two rows of the weight. Past the end, they repeat the last one.
DEVICE int weight_row(int row_tile, int index) {
  int const warp = threadIdx.x / 32 - WARPGROUP / 32;
  int const column = (row_tile * ROWS + warp * 16) / HALVES + quad();
  return GLU == no_glu ? smaller(column + 8 * index, OUTPUTS - 1)
                       : smaller(column, OUTPUTS - 1) + index * OUTPUTS;
}

// Takes an `item` of the weights' ring, and COUNT of the other from `first_input`. Unless it WAITS
// for each stage's wgmmas, the last are left running: see `finish_slabs`.
template <bool WAITS, int COUNT = STAGES, class Shared, int SUMS>
DEVICE void multiply_slab(float (&sums)[SUMS], Shared& shared, int consumer, u32 item,
                          u32 first_input, bool adds, Scales<SLAB_INPUTS> const (&scales)[2]) {
  static_assert(IS_WIDENED || !WAITS);
  u8 const* weights = shared.weights[shared.weight_ring.read(item)] + consumer * 64 * 128;
  // The four threads of a row all read its chunks, and each widens its own pairs.
  constexpr int CHUNKS = 8 / STAGES;
  Chunk chunks[2][CHUNKS];
  auto load_chunks = [&](int stage) {
#pragma unroll
    for (int index = 0; index < 2 * CHUNKS; index++) {
      int const row = threadIdx.x % WARPGROUP / 32 * 16 + index % 2 * 8 + quad();
      chunks[index % 2][index / 2] = *reinterpret_cast<Chunk const*>(
          weights + Weights::offset(row, stage * CHUNKS + index / 2));
    }
  };
  // If there are registers for it, they are read a stage ahead.
  constexpr bool AHEAD = !WAITS && HAS_ROOM && SUMS < 128;
#pragma unroll
  for (int stage = 0; stage < COUNT; stage++) {
    u32 left[4][4];
    if constexpr (IS_WIDENED) {
      if (stage == 0 || !(AHEAD || WAITS)) load_chunks(stage);
#pragma unroll
      for (int pair = 0; pair < 16; pair++) {
        int const row = pair % 2, column = pair / 2 * 8;
        left[pair / 4][pair % 4] =
            widen(chunks[row][column / CHUNK_VALUES], column % CHUNK_VALUES / 8, member(),
                  scales[row].at(64 * stage + column));
      }
      if (AHEAD && stage + 1 < COUNT) load_chunks(stage + 1);
#pragma unroll
      for (auto& step : left) pin(step);
    }
    u32 const input = first_input + stage;
    u32 const inputs = shared_address(shared.inputs[shared.input_ring.read(input)]);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < 4; step++) {
      u64 const right = Tile<2 * SUMS>::columns(inputs, step);
      if constexpr (IS_WIDENED)
        wgmma<OPERAND, false>(sums, left[step], right, adds || stage || step);
      else
        wgmma<OPERAND>(sums, Weights::columns(shared_address(weights), step), right, adds || step);
    }
    wgmma_commit();
    if constexpr (WAITS) {
      stage + 1 < COUNT ? load_chunks(stage + 1) : shared.weight_ring.release(item);
      wgmma_wait<0>();
      shared.input_ring.release(input);
    } else {
      wgmma_wait<1>();
      shared.input_ring.release(input - 1, adds || stage);
    }
  }
  if constexpr (!WAITS)
    IS_WIDENED ? shared.weight_ring.release(item) : shared.weight_ring.release(item - 1, adds);
}

// `item` and `input` are each ring's next.
template <class Shared, int SUMS>
DEVICE void finish_slabs(float (&sums)[SUMS], Shared& shared, u32 item, u32 input) {
  wgmma_wait<0>();
  pin(sums);
  shared.input_ring.release(input - 1);
  if constexpr (!IS_WIDENED) shared.weight_ring.release(item - 1);
}

// Results are staged with a row for each token, swizzled as the TMA reads them.
DEVICE u32 staged_offset(u32 offset) { return offset ^ offset / 128 % (RESULT_BYTES / 16) * 16; }

// Transposes a warpgroup's results for COUNT tokens from `first` into shared memory. `sum` gives
// the finished sum of one of the thread's two rows, for a token that lacks the thread's own offset.
template <int COUNT, class Sum>
DEVICE void stage_results(u32 staged, int first, Sum sum) {
  constexpr int AT_ONCE = 16 * HALVES;
  auto result = [&](int token, int index) {
    return GLU == no_glu ? sum(token, index) : apply_glu(sum(token, 0), sum(token, 1));
  };
  u32 pairs[COUNT / AT_ONCE][4];
#pragma unroll
  for (int pair = 0; pair < COUNT / AT_ONCE * 4; pair++) {
    int const token = first + pair * HALVES / 2 * 8;
    pairs[pair / 4][pair % 4] = pack<DTYPE>(result(token, pair % 2), result(token + 1, pair % 2));
  }
  // A lane gives the address of one token's eight outputs.
  u32 const warp = threadIdx.x % WARPGROUP / 32;
  u32 const own = staged_offset(GLU == no_glu ? (lane() / 16 * 8 + lane() % 8) * RESULT_BYTES +
                                                    (2 * warp + lane() / 8 % 2) * 16
                                              : lane() * RESULT_BYTES + warp * 16);
#pragma unroll
  for (int part = 0; part < COUNT / AT_ONCE; part++)
    store_transposed(staged + own + part * AT_ONCE * RESULT_BYTES, pairs[part]);
}
