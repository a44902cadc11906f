// Decode attention over the paged cache, with the merge of a split context in the same launch.
//
// A block takes a share of one decode tile's context for one KV head, and its warps take that
// share's pages in turn. Each warp has a ring of its own, so no barrier is needed until their
// results are merged. As in mma_gemv.cu, a thread's terms of a sum are 16 neighbouring bytes. A
// tile's last block to finish merges its splits.
//
// Constants: those of decode_tiles.cuh and softmax.cuh; HEADS, KV_HEADS, HEAD_DIM, STRIDE and
// QUERY_STEP, as in wgmma_prefill.cu; and SLOTS, the pages of keys or values that a warp has in
// flight. With no SHARES, each tile has `most_splits` rows of the grid, and uses as many as
// `split_size` calls for.
#include "attention/decode_tiles.cuh"
#include "attention/softmax.cuh"

constexpr int WARPS = THREADS / 32, GROUP = HEADS / KV_HEADS, QUERIES = 16;
constexpr int CHUNK_VALUES = FP8_CACHE ? 16 : 8, ROW_CHUNKS = HEAD_DIM / CHUNK_VALUES;
constexpr int COPIES = PAGE_SIZE * ROW_CHUNKS / 32, FOURS = HEAD_DIM / 4;
// With fewer pages for a warp, a split costs more than it saves. With more splits, so does their
// merge.
constexpr int LEAST_PAGES = 4 * WARPS, MAX_SPLITS = 64;
// The splits whose loads are in flight together.
constexpr int MERGED = 17;
static_assert(PAGE_SIZE == 16 && ROW_CHUNKS % 8 == 0 && SLOTS % 2 == 0);

struct Shared {
  union {
    Chunk ring[SLOTS][PAGE_SIZE * ROW_CHUNKS];
    Four results[QUERIES][FOURS];
  } warps[WARPS];
  float weights[WARPS][QUERIES];
  bool is_last;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A mean of partial results. Each one's weight is given as a base-2 logarithm.
struct Mean {
  float highest = NO_SCORE, total = 0;
  Four sum{};

  DEVICE void add(float log_weight, Four part) {
    float next = fmaxf(highest, log_weight), kept = fast_exp2(highest - next),
          weight = fast_exp2(log_weight - next);
    highest = next, total = total * kept + weight;
#pragma unroll
    for (int index = 0; index < 4; index++)
      sum.value[index] = sum.value[index] * kept + part.value[index] * weight;
  }

  DEVICE Four value() const {
    Four mean = sum;
#pragma unroll
    for (float& value : mean.value) value = __fdividef(value, total);
    return mean;
  }
};

// Where a page's chunk lies in the ring: in another bank than those that are read with it.
DEVICE u32 place(u32 key, u32 chunk, bool is_values) {
  return key * ROW_CHUNKS + (chunk ^ (is_values ? key & 6 : key % 2 * 4));
}

// One of a chunk's values from two neighbouring keys.
DEVICE u32 value_pair(Chunk const& even, Chunk const& odd, int index) {
  if constexpr (FP8_CACHE) {
    return fp8_to_float16_pair(
        permute(even.word[index / 4], odd.word[index / 4], index % 4 < 2 ? 0x5140 : 0x7362),
        index % 2);
  }
  return permute(even.word[index / 2], odd.word[index / 2], index % 2 ? 0x7632 : 0x5410);
}

DEVICE u32 query_pair(u32 pair) {
  return MATH == DTYPE ? pair : pack<MATH>(unpack<DTYPE>(pair, 0), unpack<DTYPE>(pair, 1));
}

DEVICE u32 key_pair(Chunk const& chunk, int pair) {
  return FP8_CACHE ? fp8_to_float16_pair(chunk.word[pair / 2], pair % 2) : chunk.word[pair];
}

// A tile's queries for one KV head. A row is one head of one token.
struct Rows {
  u16 const* qkv;
  int first_token, kv_head, count;

  DEVICE i64 token(int row) const { return first_token + row / GROUP; }
  DEVICE int head(int row) const { return kv_head * GROUP + row % GROUP; }
  DEVICE u16 const* query(int row) const {
    return qkv + token(row) * STRIDE + head(row) * QUERY_STEP * HEAD_DIM;
  }

  // A thread's two rows. Past the last, they repeat it.
  DEVICE int own(int half) const { return smaller(8 * half + quad(), count - 1); }

  // The left operand of each MMA, with the channels in the order in which a thread has the keys'.
  DEVICE void load(u32 (&queries)[HEAD_DIM / 16][4]) const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      Chunk const* octets = reinterpret_cast<Chunk const*>(query(own(half)));
#pragma unroll
      for (int octet = 0; octet < HEAD_DIM / 32; octet++) {
        Chunk chunk =
            octets[FP8_CACHE ? (octet / 2 * 4 + member()) * 2 + octet % 2 : octet * 4 + member()];
#pragma unroll
        for (int pair = 0; pair < 4; pair++)
          queries[2 * octet + pair / 2][pair % 2 * 2 + half] = chunk.word[pair];
      }
    }
  }
};

// A warp's pages, on their way into its ring.
struct Pages {
  Chunk (&ring)[SLOTS][PAGE_SIZE * ROW_CHUNKS];
  Context context;
  int const* table;
  Chunk const *keys, *values;
  int first, count;
  // Each lane knows one of the next 32 pages, and one of the 32 after those.
  u32 known = look_up(0), known_next = look_up(32);

  DEVICE int start(int index) const { return (first + index * WARPS) * PAGE_SIZE; }
  DEVICE Chunk* slot(int index, bool is_values) const {
    return ring[index % (SLOTS / 2) * 2 + is_values];
  }

  DEVICE u32 look_up(int from) const {
    return from + lane() < count ? load_early<4>(table + first + (from + lane()) * WARPS) : 0;
  }

  DEVICE Chunk const* page(int index, bool is_values) const {
    i64 number = __shfl_sync(ALL_LANES, known, index % 32);
    return (is_values ? values : keys) + number * PAGE_SIZE * ROW_CHUNKS;
  }

  // Into L2, which is safe while the kernel before may still write to them.
  DEVICE void prefetch_first() const {
#pragma unroll
    for (int index = 0; index < SLOTS / 2; index++) {
      Chunk const* own = page(index, lane() >= 16) + lane() % 16 * 8;
#pragma unroll
      for (int line = 0; line < PAGE_SIZE * ROW_CHUNKS / 8; line += 16)
        if (index < count) prefetch(own + line * 8);
    }
  }

  DEVICE void fetch(int index, bool is_values) {
    if (index < count) {
      if (!is_values && index && index % 32 == 0)
        known = known_next, known_next = look_up(index + 32);
      Chunk const* source = page(index, is_values) + lane();
#pragma unroll
      for (int copy = 0; copy < COPIES; copy++) {
        u32 key = (copy * 32 + lane()) / u32(ROW_CHUNKS);
        int position = start(index) + key;
        bool is_seen = position < context.end() && (!WINDOW || position >= context.oldest());
        Chunk* target = slot(index, is_values) + place(key, lane() % ROW_CHUNKS, is_values);
        // A mask would not hide a NaN among the values, so those become zeros.
        copy_async(shared_address(target), source + copy * 32, is_seen || !is_values);
      }
    }
    commit_copies();
  }

  DEVICE Chunk const* arrived(int index, bool is_values) const {
    wait_for_copies<SLOTS - 1>();
    __syncwarp();
    return slot(index, is_values);
  }
};

// The results of the `index`th of several MMAs side by side.
DEVICE auto& eight_columns(float* results, int index) {
  return *reinterpret_cast<float (*)[4]>(results + 4 * index);
}

// Leaves the result for a warp's pages in place of its ring, and its weight in `weights`.
DEVICE void attend(Rows rows, Pages& pages, float scale, float value_scale,
                   Four (&results)[QUERIES][FOURS], float (&weights)[QUERIES]) {
  u32 queries[HEAD_DIM / 16][4];
  rows.load(queries);
#pragma unroll
  for (int item = 0; item < SLOTS; item++) pages.fetch(item / 2, item % 2);
#pragma unroll
  for (int pair = 0; pair < HEAD_DIM / 4; pair++)
    queries[pair / 4][pair % 4] = query_pair(queries[pair / 4][pair % 4]);

  Softmax softmax{{scale, scale}};
  float output[HEAD_DIM / 2] = {};
#pragma unroll 1
  for (int index = 0; index < pages.count; index++) {
    Chunk const* keys = pages.arrived(index, false);
    float scores[8] = {};
#pragma unroll
    for (int copy = 0; copy < COPIES; copy++) {
      Chunk const chunk = keys[place(copy % 2 * 8 + quad(), copy / 2 * 4 + member(), false)];
#pragma unroll
      for (int step = 0; step < CHUNK_VALUES / 4; step++) {
        mma<MATH>(eight_columns(scores, copy % 2), queries[copy / 2 * (CHUNK_VALUES / 4) + step],
                  key_pair(chunk, 2 * step), key_pair(chunk, 2 * step + 1));
      }
    }
    pages.fetch(index + SLOTS / 2, false);
    int const ahead = pages.context.first_position - pages.start(index) - 2 * member();
    softmax.update(scores, true, {ahead + rows.own(0) / GROUP, ahead + rows.own(1) / GROUP});
    softmax.correct(output);
    u32 left[4];
#pragma unroll
    for (int pair = 0; pair < 4; pair++)
      left[pair] = pack<MATH>(scores[2 * pair], scores[2 * pair + 1]);

    Chunk const* values = pages.arrived(index, true);
#pragma unroll
    for (int copy = 0; copy < COPIES; copy += 4) {
      Chunk v[4];
#pragma unroll
      for (int key = 0; key < 4; key++)
        v[key] = values[place(key / 2 * 8 + 2 * member() + key % 2, 2 * copy + quad(), true)];
#pragma unroll
      for (int value = 0; value < CHUNK_VALUES; value++) {
        mma<MATH>(eight_columns(output, copy / 4 * CHUNK_VALUES + value), left,
                  value_pair(v[0], v[1], value), value_pair(v[2], v[3], value));
      }
    }
    pages.fetch(index + SLOTS / 2, true);
  }

  softmax.sum_totals();
#pragma unroll
  for (int half = 0; half < 2; half++) {
    int const row = 8 * half + quad();
    if (row >= rows.count) continue;
    float const total = softmax.total[half], size = total > 0 ? __fdividef(value_scale, total) : 0;
    weights[row] = total > 0 ? softmax.highest[half] + __log2f(total) : NO_SCORE;
    // Results of the same column in neighbouring MMAs are neighbouring channels.
#pragma unroll
    for (int first = 0; first < HEAD_DIM / 8; first += 4) {
#pragma unroll
      for (int odd = 0; odd < 2; odd++) {
        Four four;
#pragma unroll
        for (int index = 0; index < 4; index++)
          four.value[index] = output[4 * (first + index) + 2 * half + odd] * size;
        int chunk = first / CHUNK_VALUES * 8 + 2 * member() + odd;
        results[row][(chunk * CHUNK_VALUES + first % CHUNK_VALUES) / 4] = four;
      }
    }
  }
}

// Writes four channels of a row, from the mean over its whole context.
DEVICE void finish(Rows rows, int row, int four, Mean mean, float const* sinks, u16* outputs) {
  if (sinks) mean.add(sinks[rows.head(row)] * LOG2_E, {});
  Four result = mean.value();
  if constexpr (QUERY_STEP == 2) {
    u64 gates = reinterpret_cast<u64 const*>(rows.query(row) + HEAD_DIM)[four];
#pragma unroll
    for (int index = 0; index < 4; index++)
      result.value[index] *= sigmoid(unpack<DTYPE>(gates >> 16 * index, 0));
  }
  u16* own = outputs + (rows.token(row) * HEADS + rows.head(row)) * HEAD_DIM;
  reinterpret_cast<u64*>(own)[four] = pack_four<DTYPE>(result);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    mma_decode(u16 const* qkv, Chunk const* cache, float const* sinks, u16* outputs,
               int const* block_table, i64 const* tiles, i64 const* slots, i64 const* positions,
               int capacity, int block_table_stride, float scale, float value_scale, int tile_count,
               int most_splits, i64 const* split_size, Four* parts, float* part_weights,
               int* arrivals) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  int const warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), kv_head = blockIdx.x;
  Work work = SHARES ? find_work(tiles, positions, tile_count, LEAST_PAGES, MAX_SPLITS)
                     : Work{int(blockIdx.y / most_splits), int(blockIdx.y % most_splits)};
  Context const context = Context::of(tiles, positions, work.tile);
  if constexpr (!SHARES)
    work.splits = smaller(most_splits, ceil_div(context.pages() * PAGE_SIZE, *split_size));
  if (work.split >= work.splits) {
    // One block is enough to keep the next kernel from starting early.
    if (blockIdx.y == 0) wait_for_inputs();
    return;
  }

  int const share = ceil_div(context.pages(), work.splits), skipped = work.split * share;
  Chunk const* keys = cache + i64(kv_head) * capacity * ROW_CHUNKS;
  Pages pages{shared.warps[warp].ring,
              context,
              block_table + slots[context.first_token] * block_table_stride,
              keys,
              keys + i64(KV_HEADS) * capacity * ROW_CHUNKS,
              context.oldest() / PAGE_SIZE + skipped + warp,
              ceil_div(smaller(share, context.pages() - skipped) - warp, WARPS)};
  pages.prefetch_first();
  wait_for_inputs();
  Rows const rows{qkv, context.first_token, kv_head, context.count * GROUP};
  attend(rows, pages, scale, value_scale, shared.warps[warp].results, shared.weights[warp]);
  __syncthreads();

  int const first_part =
      SHARES ? (blockIdx.y - work.split) * QUERIES : context.first_token * GROUP * most_splits;
  auto part_of = [&](int split, int row) {
    return (first_part + split * rows.count + row) * KV_HEADS + kv_head;
  };
  for (int item = threadIdx.x; item < rows.count * FOURS; item += THREADS) {
    int row = item / FOURS, four = item % FOURS;
    Mean mean;
#pragma unroll
    for (int from = 0; from < WARPS; from++)
      mean.add(shared.weights[from][row], shared.warps[from].results[row][four]);
    if (work.splits == 1) {
      finish(rows, row, four, mean, sinks, outputs);
    } else {
      parts[part_of(work.split, row) * FOURS + four] = mean.value();
      part_weights[part_of(work.split, row)] = mean.highest + __log2f(mean.total);
    }
  }
  if (work.splits == 1) return;

  __syncthreads();
  if (threadIdx.x == 0)
    shared.is_last = arrives_last(arrivals + work.tile * KV_HEADS + kv_head, work.splits);
  __syncthreads();
  if (!shared.is_last) return;
  for (int item = threadIdx.x; item < rows.count * FOURS; item += THREADS) {
    int row = item / FOURS, four = item % FOURS;
    Mean mean;
#pragma unroll 1
    for (int first = 0; first < work.splits; first += MERGED) {
      float weights[MERGED];
      Four values[MERGED];
#pragma unroll
      for (int index = 0; index < MERGED; index++) {
        int const part = part_of(smaller(first + index, work.splits - 1), row);
        weights[index] = part_weights[part], values[index] = parts[part * FOURS + four];
      }
#pragma unroll
      for (int index = 0; index < MERGED; index++)
        if (first + index < work.splits) mean.add(weights[index], values[index]);
    }
    finish(rows, row, four, mean, sinks, outputs);
  }
}
