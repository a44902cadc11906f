// Prefill attention for Hopper, over the paged cache, in the manner of FlashAttention-3.
//
// A block takes one head of a prefill tile. One warpgroup copies keys and values into a ring in
// shared memory, and widens them if they are FP8. Two more have 64 queries each, and take turns
// on the tensor cores, so that one's softmax runs under the other's matmuls.
//
// Constants: those of softmax.cuh; HEADS, KV_HEADS, HEAD_DIM and PAGE_SIZE; STRIDE and
// QUERY_STEP, from one token's QKV and from one query to the next; KEYS for a pass; the ring's
// SLOTS.
#include "attention/softmax.cuh"
#include "cuda/ring.cuh"
#include "cuda/tile.cuh"
#include "cuda/wgmma.cuh"

constexpr int CONSUMERS = 2, QUERIES = 64, OCTETS = HEAD_DIM / 8;
// The queries that a warpgroup moves at once, with an octet for each thread.
constexpr int COPIED_ROWS = WARPGROUP / OCTETS;
// Where there are registers for them, this saves shared memory a quarter of its reads.
constexpr bool HOLDS_QUERIES = HEAD_DIM <= 128;
constexpr int OWN_BARRIER = 1, TURN_BARRIER = OWN_BARRIER + CONSUMERS;
using Queries = Tile<QUERIES>;
using Entries = Tile<KEYS>;

struct Shared {
  u8 queries[CONSUMERS][QUERIES * HEAD_DIM * 2];
  u8 entries[SLOTS][KEYS * HEAD_DIM * 2];
  Ring<SLOTS> ring;  // Its items are each pass's keys, then its values.
};
static_assert(sizeof(Shared) <= SHARED_BYTES && THREADS == (1 + CONSUMERS) * WARPGROUP);

// The positions that some query of the tile sees.
struct Context {
  int oldest, end;

  DEVICE int start(int pass) const { return (oldest / KEYS + pass) * KEYS; }
  DEVICE int passes() const { return ceil_div(end - start(0), KEYS); }
};

// Fills the ring, with a chunk of the cache for each thread at a time.
DEVICE void produce(Shared& shared, Context context, int const* pages, Chunk const* keys,
                    Chunk const* values) {
  constexpr u32 ROW_CHUNKS = FP8_CACHE ? OCTETS / 2 : OCTETS, ROWS = WARPGROUP / ROW_CHUNKS,
                COPIES = KEYS / ROWS;
  u32 const thread = threadIdx.x;
  // An FP8 chunk becomes two. Eight threads then write to different banks if they have two rows.
  u32 const first_row =
      FP8_CACHE ? thread / (2 * ROW_CHUNKS) * 2 + thread / 4 % 2 : thread / ROW_CHUNKS;
  u32 const chunk =
      FP8_CACHE ? thread / 8 % (ROW_CHUNKS / 4) * 4 + thread % 4 : thread % ROW_CHUNKS;
  // Each lane knows one of a pass's pages.
  auto load_page = [&](int pass) {
    int position = context.start(pass) + thread % (KEYS / PAGE_SIZE) * PAGE_SIZE;
    return position < context.end ? load_early<4>(pages + position / PAGE_SIZE) : 0;
  };
  auto source = [&](Chunk const* entries, u32 page, u32 copy) {
    u32 location = __shfl_sync(
        ALL_LANES, page, copy * ROWS / PAGE_SIZE + (ROWS > PAGE_SIZE ? first_row / PAGE_SIZE : 0));
    Chunk const* own = entries + (first_row % PAGE_SIZE * ROW_CHUNKS + chunk) +
                       u64(location) * (PAGE_SIZE * ROW_CHUNKS);
    return own + copy * ROWS % PAGE_SIZE * ROW_CHUNKS;
  };
  // Others read as zeros: a page behind the window has been freed, and a mask would not hide a
  // NaN.
  auto is_wanted = [&](int pass, int copy) {
    int first = context.start(pass) + first_row, row = copy * ROWS;
    return row < context.end - first && (!WINDOW || row >= context.oldest - first);
  };
  // Rows that are 8 apart have the same swizzle.
  auto place = [&](auto slot, u32 copy, u32 octet) {
    return slot + Entries::offset(first_row + copy * ROWS % 8, octet) + copy * ROWS / 8 * 8 * 128;
  };

  u32 page = load_page(0), next_page = load_page(1);
  wait_for_inputs();
#pragma unroll 1
  for (int item = 0; item < 2 * context.passes(); item++) {
    Chunk const* entries = item % 2 ? values : keys;
    if constexpr (FP8_CACHE) {
      Chunk codes[COPIES] = {};
#pragma unroll
      for (int copy = 0; copy < COPIES; copy++)
        if (Chunk const* from = source(entries, page, copy); is_wanted(item / 2, copy))
          codes[copy] = *from;
      u8* slot = shared.entries[shared.ring.claim(item)];
#pragma unroll
      for (int copy = 0; copy < COPIES; copy++) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
          Chunk wide;
#pragma unroll
          for (int pair = 0; pair < 4; pair++) {
            wide.word[pair] =
                fp8_to_float16_pair(codes[copy].word[2 * half + pair / 2] >> pair % 2 * 16);
          }
          *reinterpret_cast<Chunk*>(place(slot, copy, 2 * chunk + half)) = wide;
        }
      }
      fence_shared_stores();
      shared.ring.publish(item);
    } else {
      u32 slot = shared_address(shared.entries[shared.ring.claim(item)]);
#pragma unroll
      for (int copy = 0; copy < COPIES; copy++) {
        copy_async(place(slot, copy, chunk), source(entries, page, copy),
                   is_wanted(item / 2, copy));
      }
      shared.ring.publish_after_copies(item);
    }
    if (item % 2) page = next_page, next_page = load_page(item / 2 + 2);
  }
  commit_copies();
  wait_for_copies<0>();
}

// Leaves the normalized result for 64 queries, from `first_position`, where they were.
DEVICE void consume(Shared& shared, Context context, int consumer, int first_position,
                    float const* sink, float scale, float value_scale) {
  u8* own = shared.queries[consumer];
  u32 const queries = shared_address(own);
  int const first_row = threadIdx.x % WARPGROUP / 32 * 16 + quad();
  Softmax softmax{scale};
  if (sink)
#pragma unroll
    for (int row = 0; row < 2; row++)
      softmax.highest[row] = *sink * LOG2_E, softmax.total[row] = member() == 0;
  float scores[KEYS / 2], output[HEAD_DIM / 2] = {};
  u32 weights[KEYS / 16][4], values, held[HEAD_DIM / 16][4];
  if constexpr (HOLDS_QUERIES) {
#pragma unroll
    for (int pair = 0; pair < HEAD_DIM / 4; pair++) {
      held[pair / 4][pair % 4] = reinterpret_cast<u32 const*>(
          own + Queries::offset(first_row + pair % 2 * 8, pair / 2))[member()];
    }
  }

  auto start_scores = [&](int pass) {
    u32 keys = shared_address(shared.entries[shared.ring.read(2 * pass)]);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < HEAD_DIM / 16; step++) {
      if constexpr (HOLDS_QUERIES) {
        wgmma<MATH, false>(scores, held[step], Entries::columns(keys, step), step > 0);
      } else {
        wgmma<MATH>(scores, Queries::columns(queries, step), Entries::columns(keys, step),
                    step > 0);
      }
    }
    wgmma_commit();
  };
  auto start_output = [&] {
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < KEYS / 16; step++)
      wgmma<MATH, true>(output, weights[step], Entries::rows(values, step));
    wgmma_commit();
  };
  auto weigh = [&](int pass) {
    pin(scores);
    shared.ring.release(2 * pass);
    int behind = first_position - context.start(pass), ahead = behind + first_row - 2 * member();
    softmax.update(scores, behind < KEYS - 1 || (WINDOW && behind + QUERIES > WINDOW),
                   {ahead, ahead + 8});
    pin(scores);
    // This wait is a branch, which keeps the assembler from moving the softmax past a wgmma's
    // wait.
    values = shared_address(shared.entries[shared.ring.read(2 * pass + 1)]);
  };
  auto round_weights = [&] {
#pragma unroll
    for (int pair = 0; pair < KEYS / 4; pair++)
      weights[pair / 4][pair % 4] = pack<MATH>(scores[2 * pair], scores[2 * pair + 1]);
#pragma unroll
    for (auto& step : weights) pin(step);
  };

  if (consumer) barrier_arrive(TURN_BARRIER, CONSUMERS * WARPGROUP);
  start_scores(0);
  wgmma_wait<0>();
  weigh(0);
  round_weights();
  int const passes = context.passes();
#pragma unroll 1
  for (int pass = 1; pass < passes; pass++) {
    barrier_sync(TURN_BARRIER + consumer, CONSUMERS * WARPGROUP);
    start_scores(pass);
    start_output();
    barrier_arrive(TURN_BARRIER + 1 - consumer, CONSUMERS * WARPGROUP);
    wgmma_wait<1>();
    weigh(pass);
    wgmma_wait<0>();
    pin(output);
    shared.ring.release(2 * pass - 1);
    round_weights();
    softmax.correct(output);
    pin(output);
  }
  start_output();
  softmax.sum_totals();
  float const sizes[2] = {__fdividef(value_scale, softmax.total[0]),
                          __fdividef(value_scale, softmax.total[1])};
  wgmma_wait<0>();
  pin(output);
#pragma unroll
  for (int index = 0; index < HEAD_DIM / 2; index += 2) {
    float size = sizes[row_of(index)];
    u8* chunk = own + Queries::offset(first_row + 8 * row_of(index), index / 4);
    reinterpret_cast<u32*>(chunk)[member()] =
        pack<DTYPE>(output[index] * size, output[index + 1] * size);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    wgmma_prefill(u16 const* qkv, Chunk const* cache, float const* sinks, u16* outputs,
                  int const* block_table, i64 const* tiles, i64 const* slots, i64 const* positions,
                  int capacity, int block_table_stride, float scale, float value_scale) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  int const head = blockIdx.x, group = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  i64 const* tile = tiles + 3 * blockIdx.y;
  i64 const first_token = tile[0] + tile[2];
  int const count = smaller(tile[1] - tile[2], CONSUMERS * QUERIES);
  if (count <= 0) return wait_for_inputs();
  int const first_position = positions[first_token];
  Context const context{WINDOW ? larger(first_position + 1 - WINDOW, 0) : 0,
                        first_position + count};
  shared.ring.init(WARPGROUP, CONSUMERS * WARPGROUP / 32);
  __syncthreads();

  if (group == 0) {
    give_up_registers<56>();
    i64 const head_chunks = i64(capacity) * (FP8_CACHE ? OCTETS / 2 : OCTETS);
    Chunk const* keys = cache + head / (HEADS / KV_HEADS) * head_chunks;
    produce(shared, context, block_table + slots[first_token] * block_table_stride, keys,
            keys + KV_HEADS * head_chunks);
  } else {
    take_registers<224>();
    int const consumer = group - 1, first_row = threadIdx.x % WARPGROUP / OCTETS,
              octet = threadIdx.x % OCTETS;
    int const rows = count - consumer * QUERIES;
    i64 const token = first_token + consumer * QUERIES;
    auto staged = [&](int row) {
      return reinterpret_cast<Chunk*>(shared.queries[consumer] + Queries::offset(row, octet));
    };
    auto query = [&](int row) {
      return reinterpret_cast<Chunk const*>(qkv + (token + row) * STRIDE +
                                            head * QUERY_STEP * HEAD_DIM) +
             octet;
    };

    wait_for_inputs();
    Chunk chunks[QUERIES / COPIED_ROWS];
#pragma unroll
    for (int copy = 0; copy < QUERIES / COPIED_ROWS; copy++) {
      int row = first_row + copy * COPIED_ROWS;
      chunks[copy] = row < rows ? *query(row) : Chunk{};
    }
#pragma unroll
    for (int copy = 0; copy < QUERIES / COPIED_ROWS; copy++) {
#pragma unroll
      for (u32& pair : chunks[copy].word) pair = query_pair(pair);
      *staged(first_row + copy * COPIED_ROWS) = chunks[copy];
    }
    fence_shared_stores();
    barrier_sync(OWN_BARRIER + consumer, WARPGROUP);

    consume(shared, context, consumer, first_position + consumer * QUERIES,
            sinks ? sinks + head : nullptr, scale, value_scale);

    barrier_sync(OWN_BARRIER + consumer, WARPGROUP);
#pragma unroll 4
    for (int row = first_row; row < smaller(rows, QUERIES); row += COPIED_ROWS) {
      Chunk result = *staged(row);
      if constexpr (QUERY_STEP == 2) {
        Chunk gates = query(row)[OCTETS];
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
          auto gated = [&](int index) {
            return unpack<DTYPE>(result.word[pair], index) *
                   sigmoid(unpack<DTYPE>(gates.word[pair], index));
          };
          result.word[pair] = pack<DTYPE>(gated(0), gated(1));
        }
      }
      reinterpret_cast<Chunk*>(outputs + ((token + row) * HEADS + head) * HEAD_DIM)[octet] = result;
    }
  }
}
