// Attention for Hopper with values of 512 channels, for prefill and decode, in the manner of
// FlashMLA.
//
// A row is one head of one token, and a block has 64 rows that share a KV head. Their results would
// not fit one warpgroup's registers, so two have half of the channels each. The first also computes
// the scores, and hands their softmax to the second. A third has the TMA copy the pages.
//
// Constants: those of decode_tiles.cuh and softmax.cuh; HEADS and KV_HEADS; ROTATED, the channels
// that follow MLA's latent, which is both key and value; TILE_TOKENS; and whether it is for
// PREFILL. With no SHARES, each tile has `most_splits` rows of the grid.
#include "attention/decode_tiles.cuh"
#include "attention/softmax.cuh"
#include "cuda/ring.cuh"
#include "cuda/tile.cuh"
#include "cuda/wgmma.cuh"

constexpr int GROUP = HEADS / KV_HEADS, ROWS = 64, ROW_BLOCKS = ceil_div(TILE_TOKENS * GROUP, ROWS);
constexpr int KEYS = 64, PAGES = KEYS / PAGE_SIZE, WARPS = WARPGROUP / 32;
constexpr int VALUE_DIM = 512, VALUE_OCTETS = VALUE_DIM / 8, OWN_OCTETS = VALUE_OCTETS / 2;
constexpr int KEY_OCTETS = (VALUE_DIM + ROTATED) / 8, SLABS = KEY_OCTETS / 8;
// There is room for the latents of two passes, or for the keys and values of one.
constexpr int KINDS = ROTATED ? 1 : 2, SLOTS = 2 / KINDS, VALUES = KINDS - 1;
// Among many tiles, only a context of more pages than this is worth splitting.
constexpr int LONG_SPLIT = 128;
constexpr int BOTH_BARRIER = 1, OWN_BARRIER = 2;
using Queries = Tile<ROWS>;
using Entries = Tile<KEYS>;
static_assert(!WINDOW && !FP8_CACHE && ROTATED % 64 == 0 && THREADS == 3 * WARPGROUP);

struct Shared {
  u8 queries[SLABS * Queries::SLAB_BYTES];  // In the end, the results.
  u8 entries[KINDS][SLOTS][SLABS * Entries::SLAB_BYTES];
  // From each thread of the first consumer to its counterpart.
  Chunk weights[KEYS / 16][WARPGROUP];
  Four rescales_and_totals[WARPGROUP];
  Ring<SLOTS> rings[KINDS];
  Ring<1> softmax_ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// [tokens, heads, channels]
struct Strided {
  u16 const* values;
  int token_stride, head_stride;

  DEVICE Chunk const* octets(i64 token, i64 head) const {
    return reinterpret_cast<Chunk const*>(values + token * token_stride + head * head_stride);
  }
};

// A block's rows, and the positions from `start` to `end` that it attends to.
struct Job {
  Context context;
  Work work;
  int kv_head, first_row, rows, start, end;

  static DEVICE Job of(Context context, Work work) {
    int const first_row = blockIdx.x % ROW_BLOCKS * ROWS;
    int const rows = smaller(context.count * GROUP - first_row, ROWS);
    int const share = ceil_div(context.pages(), larger(work.splits, 1)) * PAGE_SIZE;
    int const start = work.split * share, seen = ceil_div(first_row + rows, GROUP);
    int const end = smaller(start + share, context.first_position + seen);
    return {context, work, int(blockIdx.x / ROW_BLOCKS), first_row, rows, start, end};
  }

  DEVICE int passes() const { return ceil_div(larger(end - start, 0), KEYS); }
  DEVICE i64 token(int row) const { return context.first_token + (first_row + row) / GROUP; }
  DEVICE int head(int row) const { return kv_head * GROUP + (first_row + row) % GROUP; }
  DEVICE int last_seen(int row) const {
    return smaller(context.first_position + (first_row + row) / GROUP, end - 1);
  }
};

// By one warp. A page past the end lies outside the map, and so reads as zeros.
DEVICE void fetch_pages(Shared& shared, Job const& job, TensorMap const& map, int const* table) {
  int const index = lane() % PAGES;
  auto own_page = [&](int pass) -> int {
    int const position = job.start + pass * KEYS + index * PAGE_SIZE;
    return position < job.end ? load_early<4>(table + position / PAGE_SIZE) : -1;
  };
  int next_page = own_page(0);
  wait_for_inputs();
#pragma unroll 1
  for (int pass = 0; pass < job.passes(); pass++) {
    int const page = next_page;
    next_page = own_page(pass + 1);
#pragma unroll
    for (int kind = 0; kind < KINDS; kind++) {
      auto& ring = shared.rings[kind];
      u32 const slot = shared_address(shared.entries[kind][ring.claim(pass)]);
      if (lane() == 0) ring.publish(pass, SLABS * Entries::SLAB_BYTES);
#pragma unroll 1
      for (int slab = lane() / PAGES; slab < SLABS; slab += 32 / PAGES) {
        copy_box(slot + Entries::offset(index * PAGE_SIZE, slab * 8), map,
                 {slab * 128, page * PAGE_SIZE, kind * KV_HEADS + job.kv_head, 0}, ring.full(pass));
      }
    }
  }
}

// By both consumers, with eight threads for a row. Rows past the last are zero.
DEVICE void load_queries(Shared& shared, Job const& job, Strided queries, Strided rotated) {
  int const thread = threadIdx.x - WARPGROUP;
#pragma unroll
  for (int first = 0; first < ROWS; first += 2 * WARPGROUP / 8) {
    int const row = first + thread / 8, real = smaller(row, job.rows - 1);
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++) {
      Chunk const* source =
          (8 * slab < VALUE_OCTETS ? queries : rotated).octets(job.token(real), job.head(real));
      int const octet = 8 * slab + thread % 8;
      copy_async(shared_address(shared.queries) + Queries::offset(row, octet),
                 source + octet % VALUE_OCTETS, row < job.rows);
    }
  }
  commit_copies();
  wait_for_copies<0>();
  fence_async_proxy();
  barrier_sync(BOTH_BARRIER, 2 * WARPGROUP);
}

template <int NUMBER>
struct Consumer {
  Shared& shared;
  Job const& job;
  Softmax softmax;
  float output[4 * OWN_OCTETS] = {};
  u32 weights[KEYS / 16][4];

  static DEVICE int thread() { return threadIdx.x % WARPGROUP; }
  static DEVICE int own_row(int half) { return thread() / 32 * 16 + quad() + 8 * half; }

  DEVICE void weigh(int pass) {
    u32 const queries = shared_address(shared.queries);
    u32 const keys = shared_address(shared.entries[0][shared.rings[0].read(pass)]);
    float scores[KEYS / 2];
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < KEY_OCTETS / 2; step++)
      wgmma<DTYPE>(scores, Queries::columns(queries, step), Entries::columns(keys, step), step > 0);
    wgmma_commit();
    wgmma_wait<0>();
    pin(scores);
    if constexpr (KINDS == 2) shared.rings[0].release(pass);
    int const first = job.start + pass * KEYS, column = first + 2 * member();
    softmax.update(scores, job.last_seen(0) < first + KEYS - 1,
                   {job.last_seen(own_row(0)) - column, job.last_seen(own_row(1)) - column});
    shared.softmax_ring.claim(pass);
#pragma unroll
    for (int step = 0; step < KEYS / 16; step++) {
      Chunk chunk;
#pragma unroll
      for (int pair = 0; pair < 4; pair++) {
        chunk.word[pair] = weights[step][pair] =
            pack<DTYPE>(scores[8 * step + 2 * pair], scores[8 * step + 2 * pair + 1]);
      }
      shared.weights[step][thread()] = chunk;
    }
    shared.rescales_and_totals[thread()] = {softmax.rescale[0], softmax.rescale[1],
                                            softmax.total[0], softmax.total[1]};
    shared.softmax_ring.publish(pass);
  }

  DEVICE void take_weights(int pass) {
    shared.softmax_ring.read(pass);
#pragma unroll
    for (int step = 0; step < KEYS / 16; step++) {
      Chunk const chunk = shared.weights[step][thread()];
#pragma unroll
      for (int pair = 0; pair < 4; pair++) weights[step][pair] = chunk.word[pair];
    }
    Four const terms = shared.rescales_and_totals[thread()];
#pragma unroll
    for (int half = 0; half < 2; half++)
      softmax.rescale[half] = terms.value[half], softmax.total[half] = terms.value[2 + half];
    __syncwarp();
    shared.softmax_ring.release(pass);
  }

  DEVICE void add_values(int pass) {
    softmax.correct(output);
    u8* const values = shared.entries[VALUES][shared.rings[VALUES].read(pass)] +
                       Entries::offset(0, NUMBER * OWN_OCTETS);
    // The rest of the last page may be NaN, which a weight of zero would not hide.
    if (int const keys = job.end - job.start - pass * KEYS; keys < KEYS && keys % PAGE_SIZE) {
      for (int key = keys + thread() / 32; key < ceil_div(keys, PAGE_SIZE) * PAGE_SIZE;
           key += WARPS)
        *reinterpret_cast<Chunk*>(values + Entries::offset(key, lane())) = {};
      fence_async_proxy();
      barrier_sync(OWN_BARRIER + NUMBER, WARPGROUP);
    }
    pin(output);
#pragma unroll
    for (auto& step : weights) pin(step);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < KEYS / 16; step++)
      wgmma<DTYPE, true>(output, weights[step], Entries::rows(shared_address(values), step));
    wgmma_commit();
    wgmma_wait<0>();
    pin(output);
    shared.rings[VALUES].release(pass);
  }

  // See `merge_splits` in decode.py.
  DEVICE void store(u16* parts, float* part_weights, int most_splits) {
    auto first_part = [&](int row) {
      return (job.token(row) * HEADS + job.head(row)) * most_splits;
    };
    auto staged = [&](int row, int octet) {
      return shared.queries + Queries::offset(row, NUMBER * OWN_OCTETS + octet);
    };
    softmax.sum_totals();
    barrier_sync(BOTH_BARRIER, 2 * WARPGROUP);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      int const row = own_row(half);
      if (row >= job.rows) continue;
      float const total = softmax.total[half], size = total > 0 ? __fdividef(1, total) : 0;
#pragma unroll
      for (int octet = 0; octet < OWN_OCTETS; octet++) {
        float const* const pair = output + 4 * octet + 2 * half;
        reinterpret_cast<u32*>(staged(row, octet))[member()] =
            pack<DTYPE>(pair[0] * size, pair[1] * size);
      }
      if (NUMBER || most_splits == 1) continue;
      float* const own = part_weights + first_part(row);
      own[job.work.split] = total > 0 ? softmax.highest[half] + __log2f(total) : NO_SCORE;
      if (job.work.split) continue;
      for (int unused = job.work.splits + member(); unused < most_splits; unused += 4)
        own[unused] = NO_SCORE;
    }
    barrier_sync(OWN_BARRIER + NUMBER, WARPGROUP);
#pragma unroll 4
    for (int row = thread() / 32; row < job.rows; row += WARPS) {
      u16* const part = parts + (first_part(row) + job.work.split) * VALUE_DIM;
      reinterpret_cast<Chunk*>(part)[NUMBER * OWN_OCTETS + lane()] =
          *reinterpret_cast<Chunk const*>(staged(row, lane()));
    }
  }

  DEVICE void run(u16* parts, float* part_weights, int most_splits) {
#pragma unroll 1
    for (int pass = 0; pass < job.passes(); pass++) {
      NUMBER == 0 ? weigh(pass) : take_weights(pass);
      add_values(pass);
    }
    store(parts, part_weights, most_splits);
  }
};

DEVICE Job find_job(i64 const* tiles, i64 const* positions, int tile_count, int most_splits) {
  if constexpr (PREFILL) {
    i64 const* tile = tiles + 3 * blockIdx.y;
    int const first_token = tile[0] + tile[2];
    return Job::of(
        {first_token, smaller(tile[1] - tile[2], TILE_TOKENS), int(positions[first_token])},
        {int(blockIdx.y), 0, 1});
  }
  Work work = SHARES ? find_work(tiles, positions, tile_count, PAGES, most_splits)
                     : Work{int(blockIdx.y % tile_count), int(blockIdx.y / tile_count)};
  Context const context = Context::of(tiles, positions, work.tile);
  if constexpr (!SHARES) work.splits = smaller(most_splits, ceil_div(context.pages(), LONG_SPLIT));
  return Job::of(context, work);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    wgmma_wide(u16 const* queries, int token_stride, int head_stride, u16 const* rotated,
               int rotated_token_stride, int rotated_head_stride, u16* parts, float* part_weights,
               int const* block_table, i64 const* tiles, i64 const* slots, i64 const* positions,
               int block_table_stride, float scale, int tile_count, int most_splits,
               __grid_constant__ TensorMap const map) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  int const warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  Job const job = find_job(tiles, positions, tile_count, most_splits);
  if (job.rows <= 0 || job.work.split >= job.work.splits) {
    // One block is enough to keep the next kernel from starting early.
    if (blockIdx.y == 0) wait_for_inputs();
    return;
  }
  if (threadIdx.x == 0) prefetch_map(map);
  if constexpr (KINDS == 2) shared.rings[0].init(1, WARPS);
  shared.rings[VALUES].init(1, 2 * WARPS);
  shared.softmax_ring.init(WARPGROUP, WARPS);
  __syncthreads();

  if (warp < WARPS) {
    give_up_registers<40>();
    if (warp) return;
    i64 const slot = load_early<4>(slots + job.context.first_token);
    return fetch_pages(shared, job, map, block_table + slot * block_table_stride);
  }
  take_registers<232>();
  wait_for_inputs();
  load_queries(shared, job, {queries, token_stride, head_stride},
               {rotated, rotated_token_stride, rotated_head_stride});
  if (warp < 2 * WARPS)
    Consumer<0>{shared, job, {{scale, scale}}}.run(parts, part_weights, most_splits);
  else
    Consumer<1>{shared, job, {}}.run(parts, part_weights, most_splits);
}
