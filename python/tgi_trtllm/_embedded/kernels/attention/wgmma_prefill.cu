// Prefill attention for Hopper, over the paged cache, in the manner of FlashAttention-3.
//
// Blocks are persistent, and a job is one head of a prefill tile. One warpgroup has the TMA copy
// keys and values into rings in shared memory, and widens FP8 values. Two more have 64 queries
// each, and take turns on the tensor cores, so that one's softmax runs under the other's matmuls.
// The blocks of a cluster have the same KV head, and share its copies.
//
// FP8 keys are multiplied as they are, by a query that is the sum of two FP8 terms. From position
// ROUNDED_FROM it comes rounded to the first, which halves that matmul.
//
// Constants: those of softmax.cuh; HEADS, KV_HEADS, HEAD_DIM and PAGE_SIZE; STRIDE and
// QUERY_STEP, from one token's QKV and from one query to the next; KEYS for a pass; each ring's
// SLOTS; the CLUSTER's size; and ROUNDED_FROM.
#include "attention/softmax.cuh"
#include "cuda/ring.cuh"
#include "cuda/tile.cuh"
#include "cuda/wgmma.cuh"

constexpr int CONSUMERS = 2, QUERIES = 64, OCTETS = HEAD_DIM / 8;
// The queries that a warpgroup moves at once, with an octet for each thread.
constexpr int COPIED_ROWS = WARPGROUP / OCTETS, QUERY_COPIES = QUERIES / COPIED_ROWS;
constexpr Type CACHED = FP8_CACHE ? float8_e4m3fn : DTYPE;
constexpr int ROW_CHUNKS = FP8_CACHE ? OCTETS / 2 : OCTETS, KEY_STEPS = ROW_CHUNKS / 2;
constexpr int PAGES = KEYS / PAGE_SIZE, SLABS = ceil_div(ROW_CHUNKS, 8);
// Queries in registers save shared memory a quarter of its reads.
constexpr int HELD_STEPS = HEAD_DIM <= 128 ? KEY_STEPS : 0;
constexpr int OWN_BARRIER = 1, TURN_BARRIER = OWN_BARRIER + CONSUMERS;
using Queries = Tile<QUERIES>;
using Entries = Tile<KEYS>;

struct Shared {
  u8 queries[CONSUMERS][QUERIES * HEAD_DIM * 2];
  u8 entries[2][SLOTS][SLABS * Entries::SLAB_BYTES];  // Keys, then values.
#if FP8_CACHE
  u8 widened[SLOTS][KEYS * HEAD_DIM * 2];
#endif
  float query_scales[CONSUMERS][QUERIES];
  Ring<SLOTS, CLUSTER> rings[2];
  Ring<SLOTS> widened_ring;
  Ring<2, CLUSTER> job_ring;
  int job_numbers[2];

#if FP8_CACHE
  DEVICE auto& value_ring() { return widened_ring; }
  DEVICE u8* values(u32 slot) { return widened[slot]; }
#else
  DEVICE auto& value_ring() { return rings[1]; }
  DEVICE u8* values(u32 slot) { return entries[1][slot]; }
#endif
};
static_assert(sizeof(Shared) <= SHARED_BYTES && THREADS == (1 + CONSUMERS) * WARPGROUP);

struct Job {
  int first_token, count, first_position, head;
  u32 first_item;  // In the rings, where the passes of a block's jobs follow each other.

  // The positions that some query sees.
  DEVICE int oldest() const { return WINDOW ? larger(first_position + 1 - WINDOW, 0) : 0; }
  DEVICE int end() const { return first_position + count; }
  DEVICE int start(int pass) const { return (oldest() / KEYS + pass) * KEYS; }
  DEVICE int passes() const { return ceil_div(end() - start(0), KEYS); }
};

// Jobs differ in length, so a cluster takes the next whenever it has copied its last keys.
struct Jobs {
  static constexpr int PER_TILE = HEADS / CLUSTER;
  Shared& shared;
  i64 const *tiles, *positions;
  u32* tickets;
  int count;

  // Past the last, it has no tokens.
  DEVICE Job at(u32 number, u32 first_item) const {
    if (number >= count) return {};
    i64 const* tile = tiles + 3 * (number / PER_TILE);
    int const first_token = tile[0] + tile[2];
    return {first_token, smaller(tile[1] - tile[2], CONSUMERS * QUERIES),
            int(positions[first_token]), int(number % PER_TILE * CLUSTER + blockIdx.x % CLUSTER),
            first_item};
  }

  DEVICE Job first() const { return at(blockIdx.x / CLUSTER, 0); }

  // By one warp of each block, once for each job. So the last draw leaves `tickets` at zero.
  DEVICE void draw(u32 round) const {
    auto& ring = shared.job_ring;
    int* const slot = &shared.job_numbers[ring.claim(round)];
    if (lane()) return;
    int const number =
        blockIdx.x % CLUSTER ? 0 : gridDim.x / CLUSTER + atomicInc(tickets, count - 1);
    if constexpr (CLUSTER == 1) {
      *slot = number;
      ring.publish(round);
    } else {
      ring.publish(round, sizeof(number));
#pragma unroll
      for (int rank = 0; rank < CLUSTER && blockIdx.x % CLUSTER == 0; rank++)
        send_word(rank, shared_address(slot), number, ring.full(round));
    }
  }

  DEVICE Job after(Job job, u32 round) const {
    int const number = __shfl_sync(ALL_LANES, shared.job_numbers[shared.job_ring.read(round)], 0);
    if constexpr (CLUSTER > 1) fence_async_proxy();
    shared.job_ring.release(round);
    return at(number, job.first_item + job.passes());
  }
};

// One KV head of a sequence, in the paged cache.
struct Cache {
  TensorMap const& map;
  Chunk const* values;
  int const* table;
  int head;

  // Each lane knows one of a pass's pages. One that no query sees lies outside the map, and so
  // reads as zeros: it may have been freed, and a mask would not hide a NaN.
  DEVICE int own_page(Job job, int pass) const {
    int position = job.start(pass) + lane() % PAGES * PAGE_SIZE;
    bool is_seen = position < job.end() && position + PAGE_SIZE > job.oldest();
    return is_seen ? load_early<4>(table + position / PAGE_SIZE) : -1;
  }

  // By one warp, with a lane for each page of each slab.
  DEVICE void fetch(Shared& shared, Job job, int pass, int page, bool is_values) const {
    auto& ring = shared.rings[is_values];
    u32 const item = job.first_item + pass;
    u32 const slot = shared_address(shared.entries[is_values][ring.claim(item)]);
    // The rest of the last page may be NaN too, so its values are copied row by row.
    int const rows = job.end() - job.start(pass), last = rows / PAGE_SIZE;
    bool const is_cut = is_values && !FP8_CACHE && last < PAGES && rows % PAGE_SIZE;
    int const index = lane() % PAGES, slab = lane() / PAGES;
    if (slab < SLABS && index % CLUSTER == blockIdx.x % CLUSTER && !(is_cut && index == last)) {
      copy_box<CLUSTER>(slot + Entries::offset(index * PAGE_SIZE, slab * 8), map,
                        {slab * 128, page * PAGE_SIZE, is_values * KV_HEADS + head, 0},
                        ring.full(item));
    }
    if (is_cut) {
      Chunk const* source = values + i64(__shfl_sync(ALL_LANES, page, last)) * PAGE_SIZE * OCTETS;
      for (int chunk = lane(); chunk < PAGE_SIZE * OCTETS; chunk += 32) {
        int row = last * PAGE_SIZE + chunk / OCTETS;
        copy_async(slot + Entries::offset(row, chunk % OCTETS), source + chunk, row < rows);
      }
      commit_copies();
      wait_for_copies<0>();
      fence_async_proxy();
    }
    __syncwarp();
    if (lane() == 0) ring.publish(item, (PAGES - is_cut) * SLABS * PAGE_SIZE * 128);
  }
};

DEVICE void widen_values(Shared& shared, Job job, int pass) {
  constexpr int ROWS = WARPGROUP / ROW_CHUNKS;
  u32 const item = job.first_item + pass;
  // Eight neighbouring threads have eight rows, and so different banks.
  u32 const first_row = threadIdx.x / 8 / ROW_CHUNKS * 8 + threadIdx.x % 8,
            chunk = threadIdx.x / 8 % ROW_CHUNKS;
  u8 const* source = shared.entries[1][shared.rings[1].read(item)];
  int const rows = job.end() - job.start(pass) - first_row;
  Chunk codes[KEYS / ROWS] = {};
#pragma unroll
  for (int row = 0; row < KEYS; row += ROWS) {
    if (row < rows) {
      codes[row / ROWS] =
          *reinterpret_cast<Chunk const*>(source + Entries::offset(first_row, chunk) + row * 128);
    }
  }
  u8* target = shared.values(shared.widened_ring.claim(item));
#pragma unroll
  for (int row = 0; row < KEYS; row += ROWS) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      Chunk wide;
#pragma unroll
      for (int pair = 0; pair < 4; pair++) {
        wide.word[pair] =
            fp8_to_float16_pair(codes[row / ROWS].word[2 * half + pair / 2], pair % 2);
      }
      *reinterpret_cast<Chunk*>(target + Entries::offset(first_row, 2 * chunk + half) + row * 128) =
          wide;
    }
  }
  fence_async_proxy();
  __syncwarp();
  if (lane() == 0) shared.widened_ring.publish(item);
  shared.rings[1].release(item);
}

// Copies run a pass ahead of the widening.
DEVICE void produce(Jobs jobs, Job job, u32 round, Cache cache) {
  bool const fetches = threadIdx.x < 32;
  int page = cache.own_page(job, 0);
  if (round == 0) wait_for_inputs();
#pragma unroll 1
  for (int pass = 0; pass <= job.passes(); pass++) {
    if (fetches && pass < job.passes()) {
      int const next_page = cache.own_page(job, pass + 1);
      cache.fetch(jobs.shared, job, pass, page, false);
      cache.fetch(jobs.shared, job, pass, page, true);
      page = next_page;
    } else if (fetches) {
      jobs.draw(round);
      __syncwarp();
    }
    if (FP8_CACHE && pass) widen_values(jobs.shared, job, pass - 1);
  }
}

// Writes an octet of a query as FP8 terms, the second after all of the first. Returns their scale.
DEVICE float split_query(Chunk query, u8* tile, int row, int octet) {
  // A power of two keeps both terms exact.
  u32 exponent = __float_as_uint(0x1p-60f);
#pragma unroll
  for (int index = 0; index < 8; index++) {
    exponent = larger(
        exponent, __float_as_uint(unpack<DTYPE>(query.word[index / 2], index % 2)) & 0x7f800000);
  }
#pragma unroll
  for (int other = 1; other < OCTETS; other *= 2)
    exponent = larger(exponent, __shfl_xor_sync(ALL_LANES, exponent, other));
  float const inverse = __uint_as_float(__float_as_uint(0x1p7f) + __float_as_uint(1) - exponent);
  u64 terms[2] = {};
#pragma unroll
  for (int pair = 0; pair < 4; pair++) {
    float first = unpack<DTYPE>(query.word[pair], 0) * inverse,
          second = unpack<DTYPE>(query.word[pair], 1) * inverse;
    u16 const codes = pack_fp8(first, second);
    u32 const rounded = fp8_to_float16_pair(codes);
    terms[0] |= u64(codes) << 16 * pair;
    terms[1] |=
        u64(pack_fp8(first - unpack<float16>(rounded, 0), second - unpack<float16>(rounded, 1)))
        << 16 * pair;
  }
#pragma unroll
  for (int term = 0; term < 2; term++) {
    reinterpret_cast<u64*>(tile + Queries::offset(row, term * ROW_CHUNKS + octet / 2))[octet % 2] =
        terms[term];
  }
  return __uint_as_float(exponent) * 0x1p-7f;
}

// A consumer's 64 rows of a job, on their way into and out of its shared memory.
struct Rows {
  Shared& shared;
  u16 const* qkv;
  int consumer;

  static DEVICE int own(int copy) { return threadIdx.x % WARPGROUP / OCTETS + copy * COPIED_ROWS; }
  static DEVICE int octet() { return threadIdx.x % OCTETS; }
  DEVICE bool has(Job job, int row) const { return consumer * QUERIES + row < job.count; }
  DEVICE i64 token(Job job, int row) const { return job.first_token + consumer * QUERIES + row; }
  DEVICE Chunk& staged(int row) const {
    return *reinterpret_cast<Chunk*>(shared.queries[consumer] + Queries::offset(row, octet()));
  }
  DEVICE Chunk const* query(Job job, int row) const {
    return reinterpret_cast<Chunk const*>(qkv + token(job, row) * STRIDE +
                                          job.head * QUERY_STEP * HEAD_DIM) +
           octet();
  }

  DEVICE void load(Job job, Chunk (&queries)[QUERY_COPIES]) const {
#pragma unroll
    for (int copy = 0; copy < QUERY_COPIES; copy++)
      queries[copy] = has(job, own(copy)) ? *query(job, own(copy)) : Chunk{};
  }

  DEVICE void stage(Chunk const (&queries)[QUERY_COPIES]) const {
    __syncwarp();  // A row's results were read by the warp that now overwrites it.
#pragma unroll
    for (int copy = 0; copy < QUERY_COPIES; copy++) {
      if constexpr (FP8_CACHE) {
        shared.query_scales[consumer][own(copy)] =
            split_query(queries[copy], shared.queries[consumer], own(copy), octet());
      } else {
        staged(own(copy)) = queries[copy];
      }
    }
    fence_async_proxy();
    barrier_sync(OWN_BARRIER + consumer, WARPGROUP);
  }

  DEVICE void store(Job job, u16* outputs) const {
    barrier_sync(OWN_BARRIER + consumer, WARPGROUP);
#pragma unroll 4
    for (int copy = 0; copy < QUERY_COPIES; copy++) {
      int const row = own(copy);
      if (!has(job, row)) continue;
      Chunk result = staged(row);
      if constexpr (QUERY_STEP == 2) {
        Chunk gates = query(job, row)[OCTETS];
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
          auto gated = [&](int index) {
            return unpack<DTYPE>(result.word[pair], index) *
                   sigmoid(unpack<DTYPE>(gates.word[pair], index));
          };
          result.word[pair] = pack<DTYPE>(gated(0), gated(1));
        }
      }
      u16* const head = outputs + (token(job, row) * HEADS + job.head) * HEAD_DIM;
      reinterpret_cast<Chunk*>(head)[octet()] = result;
    }
  }
};

// Leaves the normalized result where the queries were. `meanwhile` runs under the last matmul.
template <int TERMS, class Meanwhile>
DEVICE void consume(Shared& shared, Job job, int consumer, float const* sink, float scale,
                    float value_scale, Meanwhile meanwhile) {
  int const first_position = job.first_position + consumer * QUERIES;
  u8* own = shared.queries[consumer];
  u32 const queries = shared_address(own);
  int const first_row = threadIdx.x % WARPGROUP / 32 * 16 + quad();
  Softmax softmax{{scale, scale}};
  if constexpr (FP8_CACHE)
#pragma unroll
    for (int row = 0; row < 2; row++)
      softmax.scales[row] *= shared.query_scales[consumer][first_row + 8 * row];
  if (sink)
#pragma unroll
    for (int row = 0; row < 2; row++)
      softmax.highest[row] = *sink * LOG2_E, softmax.total[row] = member() == 0;
  float scores[KEYS / 2], output[HEAD_DIM / 2] = {};
  u32 weights[KEYS / 16][4], values, held[KEY_STEPS][4];
#pragma unroll
  for (int word = 0; word < 4 * HELD_STEPS; word++) {
    held[word / 4][word % 4] = reinterpret_cast<u32 const*>(
        own + Queries::offset(first_row + word % 2 * 8, word / 2))[member()];
  }

  auto start_scores = [&](int pass) {
    u32 keys = shared_address(shared.entries[0][shared.rings[0].read(job.first_item + pass)]);
    wgmma_begin();
    // FP8 sums have few bits, so the small terms come first.
#pragma unroll
    for (int step = TERMS * KEY_STEPS - 1; step >= 0; step--) {
      u64 const columns = Entries::columns(keys, step % KEY_STEPS);
      bool const adds = step < TERMS * KEY_STEPS - 1;
      if (step < HELD_STEPS)
        wgmma<CACHED, false>(scores, held[step % KEY_STEPS], columns, adds);
      else
        wgmma<CACHED>(scores, Queries::columns(queries, step), columns, adds);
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
    shared.rings[0].release(job.first_item + pass);
    int behind = first_position - job.start(pass), ahead = behind + first_row - 2 * member();
    softmax.update(scores, behind < KEYS - 1 || (WINDOW && behind + QUERIES > WINDOW),
                   {ahead, ahead + 8});
    pin(scores);
    // This wait is a branch, which keeps the assembler from moving the softmax past a wgmma's
    // wait.
    values = shared_address(shared.values(shared.value_ring().read(job.first_item + pass)));
  };
  auto round_weights = [&] {
#pragma unroll
    for (int pair = 0; pair < KEYS / 4; pair++)
      weights[pair / 4][pair % 4] = pack<MATH>(scores[2 * pair], scores[2 * pair + 1]);
#pragma unroll
    for (auto& step : weights) pin(step);
  };

  start_scores(0);
  wgmma_wait<0>();
  weigh(0);
  round_weights();
  int const passes = job.passes();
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
    shared.value_ring().release(job.first_item + pass - 1);
    round_weights();
    softmax.correct(output);
    pin(output);
  }
  start_output();
  meanwhile();
  softmax.sum_totals();
  float const sizes[2] = {__fdividef(value_scale, softmax.total[0]),
                          __fdividef(value_scale, softmax.total[1])};
  wgmma_wait<0>();
  pin(output);
  shared.value_ring().release(job.first_item + passes - 1);
#pragma unroll
  for (int index = 0; index < HEAD_DIM / 2; index += 2) {
    float size = sizes[row_of(index)];
    u8* chunk = own + Queries::offset(first_row + 8 * row_of(index), index / 4);
    reinterpret_cast<u32*>(chunk)[member()] =
        pack<DTYPE>(output[index] * size, output[index + 1] * size);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
#if CLUSTER > 1
    __cluster_dims__(CLUSTER, 1, 1)
#endif
        wgmma_prefill(u16 const* qkv, Chunk const* cache, float const* sinks, u16* outputs,
                      int const* block_table, i64 const* tiles, i64 const* slots,
                      i64 const* positions, int capacity, int block_table_stride, float scale,
                      float value_scale, int tile_count, u32* tickets,
                      __grid_constant__ TensorMap const map) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  int const warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  int real_tiles = 0;  // Padding comes last.
  for (int tile = lane(); tile < tile_count; tile += 32) real_tiles += tiles[3 * tile + 1] > 0;
  Jobs const jobs{shared, tiles, positions, tickets,
                  int(__reduce_add_sync(ALL_LANES, real_tiles)) * Jobs::PER_TILE};
  Job job = jobs.first();
  if (!job.count) return wait_for_inputs();
  if (threadIdx.x == 0) prefetch_map(map);
  constexpr int WARPS = WARPGROUP / 32, PRODUCING_WARPS = FP8_CACHE ? WARPS : 1;
  shared.rings[0].init(1, CONSUMERS * WARPS);
  shared.rings[1].init(1, FP8_CACHE ? WARPS : CONSUMERS * WARPS);
  shared.widened_ring.init(WARPS, CONSUMERS * WARPS);
  shared.job_ring.init(1, PRODUCING_WARPS + CONSUMERS * WARPS);
  CLUSTER == 1 ? __syncthreads() : cluster_sync();

  if (warp < WARPS) {
    give_up_registers<FP8_CACHE ? 72 : 56>();
#pragma unroll 1
    for (u32 round = 0; job.count && warp < PRODUCING_WARPS; job = jobs.after(job, round++)) {
      int const kv_head = job.head / (HEADS / KV_HEADS);
      Chunk const* values = cache + i64(KV_HEADS + kv_head) * capacity * ROW_CHUNKS;
      int const* table =
          block_table + load_early<4>(slots + job.first_token) * i64(block_table_stride);
      produce(jobs, job, round, {map, values, table, kv_head});
    }
  } else {
    take_registers<FP8_CACHE ? 216 : 224>();
    Rows const rows{shared, qkv, warp / WARPS - 1};
    if (rows.consumer) barrier_arrive(TURN_BARRIER, CONSUMERS * WARPGROUP);
    Chunk queries[QUERY_COPIES];
    wait_for_inputs();
    rows.load(job, queries);
#pragma unroll 1
    for (u32 round = 0; job.count; round++) {
      rows.stage(queries);
      Job next;
      auto load_next = [&] { rows.load(next = jobs.after(job, round), queries); };
      float const* sink = sinks ? sinks + job.head : nullptr;
      if (FP8_CACHE && job.first_position < ROUNDED_FROM)
        consume<1 + FP8_CACHE>(shared, job, rows.consumer, sink, scale, value_scale, load_next);
      else
        consume<1>(shared, job, rows.consumer, sink, scale, value_scale, load_next);
      rows.store(job, outputs);
      job = next;
    }
  }
  // No block may leave while another can still signal its barriers.
  if constexpr (CLUSTER > 1) cluster_sync_without_memory();
}
