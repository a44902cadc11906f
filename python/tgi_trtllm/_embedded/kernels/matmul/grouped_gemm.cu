// Grouped GEMM for Hopper: each expert multiplies its own tokens, with the GLU after it.
//
// A job is a tile of an expert's rows for a group of its tokens, and takes the narrowest wgmma that
// has room for them. So jobs differ in length, and the persistent blocks draw them from a counter.
// One warp does that and has the TMA copy the weights. Two others gather the tokens' inputs.
//
// Constants: those of tma_tile.cuh and expert_groups.cuh, and the WIDTHS of a tile, up to TOKENS.
#include "matmul/expert_groups.cuh"
#include "matmul/tma_tile.cuh"

constexpr int ROW_TILES = ceil_div(OUTPUTS * HALVES, ROWS);
constexpr int ROW_STAGES = ceil_div(INPUTS, 64), LAST_STAGES = ROW_STAGES - (SLABS - 1) * STAGES;
// A thread gathers one chunk of every eighth token, four at a time.
constexpr int GATHERERS = 64, GATHERED_TOKENS = 32, INPUT_CHUNKS = INPUTS / 8;
constexpr int STAGED_TOKENS = 32 * HALVES, WEIGHT_SLOTS = 4, INPUT_SLOTS = 5;
// If a wgmma with its operand in registers outlived a turn of the loop, the assembler would set
// those registers aside for every width, and run out. Other warpgroups fill the gap.
constexpr bool WAITS = IS_WIDENED;

struct Job {
  Group group;  // An empty one ends the block's work.
  int row_tile;
  // One side of a matmul is sorted by expert. This says where the other side's tokens are.
  union {
    // The gated one's, in chunks, as they are gathered.
    Chunk sources[TOKENS / GATHERED_TOKENS][8];
    // The other's rows.
    u32 targets[TOKENS];
  };

  // For a whole warp, which then knows that it branches as one.
  DEVICE int count() const { return __shfl_sync(ALL_LANES, group.count, 0); }
};

struct Shared {
  u8 weights[WEIGHT_SLOTS][ROWS * 128];
  u8 inputs[INPUT_SLOTS][TOKENS * 128];
  u8 results[CONSUMERS][STAGED_TOKENS * RESULT_BYTES];
  Job jobs[2];
  Ring<WEIGHT_SLOTS> weight_ring;
  Ring<INPUT_SLOTS> input_ring;
  Ring<2> job_ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The last block to draw leaves the counter at zero.
DEVICE void draw_jobs(Shared& shared, TensorMap const& values, int const* assignments,
                      int const* counts, u32* counter, int tokens) {
  u32 const jobs = ExpertGroups(counts).size() * ROW_TILES;
#pragma unroll 1
  for (u32 turn = 0, number = blockIdx.x, item = 0;; turn++) {
    Group const group = ExpertGroups(counts)[number / ROW_TILES];
    int const* const own = assignments + i64(group.expert) * tokens + group.first;
    Job& job = shared.jobs[shared.job_ring.claim(turn)];
    if (lane() == 0) job.group = group, job.row_tile = number % ROW_TILES;
#pragma unroll
    for (int first = 0; first < TOKENS; first += 32) {
      if (first >= group.count) break;
      int const token = smaller(first + lane(), group.count - 1);
      if constexpr (GLU == no_glu) {
        job.targets[first + lane()] = group.target_row(own, token);
      } else {
        job.sources[first / 32][lane() % 8].word[lane() / 8] =
            group.source_row(own, token) * INPUT_CHUNKS;
      }
    }
    shared.job_ring.publish(turn);
    if (group.count == 0) return;
#pragma unroll 1
    for (int slab = 0; slab < SLABS; slab++, item++)
      copy_slab(shared, values, item, group.expert, number % ROW_TILES, slab);
    if (lane() == 0) number = gridDim.x + atomicInc(counter, jobs - 1);
    number = __shfl_sync(ALL_LANES, number, 0);
  }
}

// Rows past the group's count may hold anything, since their results are not stored.
DEVICE void gather_inputs(Shared& shared, Chunk const* x) {
  int const row = threadIdx.x % GATHERERS / 8, chunk = threadIdx.x % 8;
#pragma unroll 1
  for (u32 turn = 0, item = 0;; turn++) {
    Job const& job = shared.jobs[shared.job_ring.read(turn)];
    int const count = job.count();
    if (count == 0) break;
    Chunk const* const first_row = GLU ? x : x + u64(job.group.first_sorted + row) * INPUT_CHUNKS;
#pragma unroll 1
    for (int stage = 0; stage < ROW_STAGES; stage++, item++) {
      int const octet = 8 * stage + chunk;
      bool const inside = INPUT_CHUNKS % 8 == 0 || octet < INPUT_CHUNKS;
      Chunk const* const column = pinned(first_row + (inside ? octet : 0));
      Chunk next = job.sources[0][row];
      u32 const target = shared_address(shared.inputs[shared.input_ring.claim(item)]) +
                         Tile<TOKENS>::offset(row, chunk);
#pragma unroll
      for (int first = 0; first < TOKENS; first += GATHERED_TOKENS) {
        if (first >= count) break;
        Chunk const sources = next;
        if (first + GATHERED_TOKENS < TOKENS) next = job.sources[first / GATHERED_TOKENS + 1][row];
#pragma unroll
        for (int token = first; token < first + GATHERED_TOKENS; token += 8) {
          u32 const source = GLU ? sources.word[(token - first) / 8] : token * INPUT_CHUNKS;
          if (GLU || token < count - row) copy_async(target + token * 128, column + source, inside);
        }
      }
      arrive_after_copies(shared.input_ring.full(item));
    }
    __syncwarp();
    shared.job_ring.release(turn);
  }
}

struct Consumer {
  Shared& shared;
  Weight weight;
  u16* output;
  int number;
  u32 turn = 0;
  Scales<SLAB_INPUTS> next_scales[2];

  DEVICE Job const& job(u32 turn) const { return shared.jobs[shared.job_ring.read(turn)]; }

  struct Rows {
    int index[2];
  };
  static DEVICE Rows own_rows(Job const& job) {
    int const first = job.group.expert * HALVES * OUTPUTS;
    return {first + weight_row(job.row_tile, 0), first + weight_row(job.row_tile, 1)};
  }

  DEVICE void load_scales(Rows rows, int slab) {
#pragma unroll
    for (int index = 0; index < 2; index++)
      next_scales[index].load(weight, rows.index[index], slab * SLAB_INPUTS);
  }

  template <int WIDTH>
  DEVICE void store(float const (&sums)[WIDTH / 2], Job const& job,
                    RowTerms const (&terms)[2]) const {
    float const scales[2] = {terms[0].scale(), terms[1].scale()};
    float const biases[2] = {terms[0].bias(), terms[1].bias()};
    auto finished = [&](int token, int index) {
      int const at = smaller(token, WIDTH - 8) / 8 * 4 + 2 * index + token % 2;
      return sums[at] * scales[index] + biases[index];
    };
    constexpr int CHUNKS = RESULT_BYTES / 16, AT_ONCE = WARPGROUP / CHUNKS;
    int const thread = threadIdx.x % WARPGROUP, count = job.group.count;
    int const column = (job.row_tile * CONSUMERS + number) * OWN_COLUMNS + thread % CHUNKS * 8;
    u8 const* const staged = shared.results[number];
#pragma unroll
    for (int round = 0; round < WIDTH; round += STAGED_TOKENS) {
      int const end = smaller(round + STAGED_TOKENS, WIDTH);
      barrier_sync(OWN_BARRIER + number, WARPGROUP);
#pragma unroll
      for (int first = round; first < end; first += AT_ONCE) {
        stage_results<AT_ONCE>(shared_address(staged) + (first - round) * RESULT_BYTES, first,
                               finished);
      }
      barrier_sync(OWN_BARRIER + number, WARPGROUP);
#pragma unroll
      for (int first = round; first < end; first += AT_ONCE) {
        int const token = first + thread / CHUNKS;
        Chunk const results = *reinterpret_cast<Chunk const*>(
            staged + (first - round) * RESULT_BYTES + staged_offset(thread * 16));
        u32 const row = GLU ? job.group.first_sorted + token : job.targets[token];
        u16* const target = output + u64(row) * OUTPUTS + column;
        if (token < count && column < OUTPUTS) *reinterpret_cast<Chunk*>(target) = results;
      }
    }
  }

  template <int WIDTH, int... OTHERS>
  DEVICE void multiply(Job const& own) {
    if constexpr (sizeof...(OTHERS) > 0) {
      if (own.count() > WIDTH) return multiply<OTHERS...>(own);
    }
    Rows const rows = own_rows(own);
    RowTerms const terms[2] = {weight.terms(rows.index[0]), weight.terms(rows.index[1])};
    u32 const item = turn * SLABS, input = turn * ROW_STAGES;
    constexpr int WHOLE = ROW_STAGES / STAGES;
    // Left unset, the sums of every width would hold registers from one job to the next.
    float sums[WIDTH / 2] = {};
#pragma unroll 1
    for (int slab = 0; slab < WHOLE; slab++) {
      Scales<SLAB_INPUTS> const scales[2] = {next_scales[0], next_scales[1]};
      load_scales(rows, slab + 1);
      multiply_slab<WAITS>(sums, shared, number, item + slab, input + slab * STAGES, slab, scales);
    }
    if constexpr (WHOLE < SLABS) {
      multiply_slab<WAITS, LAST_STAGES>(sums, shared, number, item + WHOLE, input + WHOLE * STAGES,
                                        WHOLE, next_scales);
    }
    WAITS ? pin(sums) : finish_slabs(sums, shared, item + SLABS, input + ROW_STAGES);
    if constexpr (SCALES_VALUES || ENCODING == int4_with_zeros)
      load_scales(own_rows(job(turn + 1)), 0);
    store<WIDTH>(sums, own, terms);
  }

  DEVICE void run() {
    load_scales(own_rows(job(0)), 0);
#pragma unroll 1
    for (; job(turn).count(); turn++) {
      multiply<WIDTHS>(job(turn));
      __syncwarp();
      shared.job_ring.release(turn);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    grouped_gemm(Chunk const* x, __grid_constant__ TensorMap const values, u8 const* scales,
                 u8 const* zeros, float const* row_scales, u16 const* bias, int const* assignments,
                 int const* counts, u32* counter, u16* output, int tokens) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  shared.weight_ring.init(1, CONSUMER_WARPS);
  shared.input_ring.init(GATHERERS, CONSUMER_WARPS);
  shared.job_ring.init(32, CONSUMER_WARPS + GATHERERS / 32);
  __syncthreads();
  take_roles(
      [&](int warp) {
        // For the second matmul the groups are two kernels old, so its weights can be on their way.
        if (GLU || warp) wait_for_inputs();
        if (warp == 0) draw_jobs(shared, values, assignments, counts, counter, tokens);
        if (warp >= 2) gather_inputs(shared, x);
      },
      [&](int consumer) {
        Consumer{shared, {nullptr, scales, zeros, row_scales, bias}, output, consumer}.run();
      });
  __syncthreads();  // No warp leaves while a copy that it started is still to signal a barrier.
}
