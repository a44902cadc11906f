// Mixed-input GEMM for Hopper: 16-bit activations times a weight of 4 or 8 bits, with the GLU
// after it. With EXPERTS, it is a grouped GEMM.
//
// Only wgmma's left operand may come from registers, so that is the weight, widened on its way
// from shared memory, and the result is transposed. The blocks of a cluster split the inputs,
// and add up their results through each other's shared memory.
//
// Constants: those of weight.cuh; TOKENS for a block, and the number of WIDTHS up to that for which
// its loop is compiled; STEP, the inputs of a stage; AHEAD, the stages in flight; SPLITS, EXPERTS
// and TOP_K.
#include "cuda/helpers.cuh"
#include "cuda/tile.cuh"
#include "cuda/wgmma.cuh"
#include "matmul/weight.cuh"

constexpr int ROWS = THREADS / WARPGROUP * 64, COLUMNS = ROWS / HALVES;
constexpr int STEP_CHUNKS = STEP / CHUNK_VALUES, STEP_OCTETS = STEP / 8;
constexpr int STAGES = ceil_div(INPUTS, STEP), SPLIT_STAGES = ceil_div(STAGES, SPLITS);
// Inputs whose wgmmas are issued together, while the next ones' weights are widened.
constexpr int BATCH = STEP > 64 ? 64 : 32;
// Where the tensor cores are the limit, a stage's first wgmmas start before its copies. A branch
// there would serialize them, so copies past the last stage write zeros.
constexpr bool COPIES_LATE = TOKENS > 64;
using Inputs = Tile<TOKENS>;

struct Shared {
  union {
    struct {
      // A wgmma may still read the stage before the current one.
      u8 inputs[AHEAD + 2][TOKENS * STEP * 2];
      // The spare chunk puts neighbouring rows in different banks.
      Chunk weights[AHEAD + 1][ROWS][STEP_CHUNKS + 1];
    };
    float sums[TOKENS][ROWS + 4];
  };
  int targets[TOKENS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && ENCODING != dense);

// A block's tokens.
struct Work {
  int expert, count;
  int first;         // Among the expert's assignments, or among all tokens.
  int first_sorted;  // Among all assignments, when they are sorted by expert.
};

// Each row of the grid takes the next TOKENS of some expert. A `count` of 0 means that none is
// left.
DEVICE Work find_work(int const* counts) {
  constexpr int OWN = ceil_div(larger(EXPERTS, 1), 32);
  int sizes[OWN], own_tiles = 0, own_tokens = 0;
#pragma unroll
  for (int index = 0; index < OWN; index++) {
    sizes[index] = lane() * OWN + index < EXPERTS ? counts[lane() * OWN + index] : 0;
    own_tiles += ceil_div(sizes[index], TOKENS);
    own_tokens += sizes[index];
  }
  int tile = blockIdx.y - sum_of_earlier_lanes(own_tiles),
      sorted = sum_of_earlier_lanes(own_tokens);
  Work found{};
#pragma unroll
  for (int index = 0; index < OWN; index++) {
    int first = tile * TOKENS;
    if (tile >= 0 && first < sizes[index])
      found = {lane() * OWN + index, smaller(sizes[index] - first, TOKENS), first, sorted + first};
    tile -= ceil_div(sizes[index], TOKENS);
    sorted += sizes[index];
  }
  auto from_finder = [](int value) { return __reduce_max_sync(ALL_LANES, value); };
  return {from_finder(found.expert), from_finder(found.count), from_finder(found.first),
          from_finder(found.first_sorted)};
}

struct Block {
  Shared& shared;
  Weight weight;
  Chunk const* x;
  int const* assignments;  // The block's own.
  Work work;
  int first_column, split;

  // Past the end, rows repeat the last one, and their results are not stored.
  DEVICE int weight_row(int row) const {
    return (work.expert * HALVES + row / COLUMNS) * OUTPUTS +
           smaller(first_column + row % COLUMNS, OUTPUTS - 1);
  }

  // An expert's gated GEMM reads tokens and writes sorted rows. The other one reads those, and
  // writes a row for each assignment.
  DEVICE int source_row(int token) const {
    return EXPERTS && GLU != no_glu ? assignments[token] / TOP_K : work.first_sorted + token;
  }
  DEVICE int target_row(int token) const {
    return EXPERTS && GLU == no_glu ? assignments[token] : work.first_sorted + token;
  }

  // Leaves this split's results for WIDTH tokens in `shared.sums`.
  template <int WIDTH>
  DEVICE void multiply_tile() const {
    constexpr int WEIGHT_ROWS = THREADS / STEP_CHUNKS, WEIGHT_COPIES = ROWS / WEIGHT_ROWS;
    constexpr int INPUT_ROWS = THREADS / STEP_OCTETS, INPUT_COPIES = ceil_div(WIDTH, INPUT_ROWS);
    static_assert(ROWS % WEIGHT_ROWS == 0);
    u32 const thread = threadIdx.x;
    int const first_stage = split * SPLIT_STAGES,
              stages = smaller(SPLIT_STAGES, STAGES - first_stage);

    Chunk const* weight_rows[WEIGHT_COPIES];
#pragma unroll
    for (int copy = 0; copy < WEIGHT_COPIES; copy++)
      weight_rows[copy] = weight.row(weight_row(copy * WEIGHT_ROWS + thread / STEP_CHUNKS));
    auto copy_weights = [&](int stage, int slot) {
      int chunk =
          smaller((first_stage + stage) * STEP_CHUNKS + thread % STEP_CHUNKS, ROW_CHUNKS - 1);
      u32 target =
          shared_address(&shared.weights[slot][thread / STEP_CHUNKS][thread % STEP_CHUNKS]);
#pragma unroll
      for (int copy = 0; copy < WEIGHT_COPIES; copy++) {
        copy_async(target + copy * WEIGHT_ROWS * sizeof(shared.weights[0][0]),
                   weight_rows[copy] + chunk, stage < stages);
      }
    };
#pragma unroll
    for (int stage = 0; stage < AHEAD; stage++) copy_weights(stage, stage);

    // A thread's two rows are 8 apart, among its warp's 16.
    auto own_row = [&](int index) { return thread / 32 * 16 + index * 8 + thread % 32 / 4; };
    // Scattered loads are dear, so the four threads of a row each load another stage's scales.
    Scales<STEP> own_scales[2], next_scales[2];
    auto load_scales = [&](int stage) {
#pragma unroll
      for (int index = 0; index < 2; index++) {
        next_scales[index].load(weight, weight_row(own_row(index)),
                                (first_stage + stage + thread % 4) * STEP);
      }
    };
    load_scales(0);
    RowTerms terms[2];
#pragma unroll
    for (int index = 0; index < 2; index++) terms[index] = weight.terms(weight_row(own_row(index)));

    u32 input_rows[INPUT_COPIES];
#pragma unroll
    for (int copy = 0; copy < INPUT_COPIES; copy++) {
      int token = copy * INPUT_ROWS + thread / STEP_OCTETS;
      input_rows[copy] = token < work.count ? source_row(token) * (INPUTS / 8) : 0;
    }
    for (int token = thread; token < work.count; token += THREADS)
      shared.targets[token] = target_row(token);
    auto copy_inputs = [&](int stage, int slot) {
      int octet = (first_stage + stage) * STEP_OCTETS + thread % STEP_OCTETS;
      bool inside = stage < stages && (INPUTS % STEP == 0 || octet < INPUTS / 8);
#pragma unroll
      for (int copy = 0; copy < INPUT_COPIES; copy++) {
        int token = copy * INPUT_ROWS + thread / STEP_OCTETS;
        u32 target =
            shared_address(shared.inputs[slot]) + Inputs::offset(token, thread % STEP_OCTETS);
        if (WIDTH % INPUT_ROWS == 0 || token < WIDTH) {
          copy_async(target, x + (input_rows[copy] + smaller(octet, INPUTS / 8 - 1)),
                     inside && token < work.count);
        }
      }
    };
    if constexpr (!EXPERTS || GLU == no_glu) wait_for_inputs();
#pragma unroll
    for (int stage = 0; stage < AHEAD; stage++) {
      copy_inputs(stage, stage);
      commit_copies();
    }

    float sums[WIDTH / 2] = {};
#pragma unroll 1
    for (u32 stage = 0; int(stage) < stages; stage++) {
      wait_for_copies<AHEAD - 1>();
      __syncthreads();
      auto copy_ahead = [&] {
        if (COPIES_LATE || int(stage) + AHEAD < stages) {
          copy_weights(stage + AHEAD, (stage + AHEAD) % (AHEAD + 1));
          copy_inputs(stage + AHEAD, (stage + AHEAD) % (AHEAD + 2));
        }
        commit_copies();
      };
      if constexpr (!COPIES_LATE) copy_ahead();
      if (stage % 4 == 0) {
#pragma unroll
        for (int index = 0; index < 2; index++) own_scales[index] = next_scales[index];
        load_scales(stage + 4);
      }
      Scales<STEP> scales[2];
#pragma unroll
      for (int index = 0; index < 2; index++)
        scales[index] = own_scales[index].of_lane(thread % 32 / 4 * 4 + stage % 4);

      u32 const inputs = shared_address(shared.inputs[stage % (AHEAD + 2)]);
#pragma unroll
      for (int first = 0; first < STEP; first += BATCH) {
        u32 left[BATCH / 16][4];
#pragma unroll
        for (int index = 0; index < 2; index++) {
          Chunk const* row = shared.weights[stage % (AHEAD + 1)][own_row(index)];
#pragma unroll
          for (int start = 0; start < BATCH; start += CHUNK_VALUES) {
            // The four threads of a row all read the chunk, and each widens its own pairs.
            Chunk const chunk = row[(first + start) / CHUNK_VALUES];
#pragma unroll
            for (int octet = 0; octet < CHUNK_VALUES / 8; octet++) {
              int column = start + 8 * octet;
              left[column / 16][column % 16 / 4 + index] =
                  widen(chunk, octet, thread % 4, scales[index].at(first + column));
            }
          }
        }
#pragma unroll
        for (auto& step : left) pin(step);
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < BATCH / 16; step++)
          wgmma<DTYPE, false>(sums, left[step], Inputs::columns(inputs, first / 16 + step));
        wgmma_commit();
        if (COPIES_LATE && first == 0) copy_ahead();
        wgmma_wait<1>();
      }
    }
    wgmma_wait<0>();
    wait_for_copies<0>();
    pin(sums);
    __syncthreads();
#pragma unroll
    for (int index = 0; index < 2; index++) {
      float bias = split ? 0 : terms[index].bias();
      float* column = &shared.sums[thread % 4 * 2][own_row(index)];
#pragma unroll
      for (int own = 0; own < WIDTH / 4; own++) {
        column[(own / 2 * 8 + own % 2) * (ROWS + 4)] =
            sums[own / 2 * 4 + index * 2 + own % 2] * terms[index].scale() + bias;
      }
    }
  }

  // Takes the narrowest loop that has room for the block's tokens.
  template <int INDEX = 1>
  DEVICE void multiply_narrowest() const {
    constexpr int WIDTH = TOKENS / WIDTHS * INDEX;
    if constexpr (INDEX < WIDTHS) {
      if (work.count > WIDTH) return multiply_narrowest<INDEX + 1>();
    }
    multiply_tile<WIDTH>();
  }

  DEVICE void store(u16* output) const {
    constexpr int FOURS = COLUMNS / 4;
#pragma unroll 2
    for (int item = split * THREADS + threadIdx.x; item < work.count * FOURS;
         item += SPLITS * THREADS) {
      int token = item / FOURS, column = item % FOURS * 4;
      Four y[2] = {};
#pragma unroll
      for (int half = 0; half < HALVES; half++) {
        Four const* own =
            reinterpret_cast<Four const*>(&shared.sums[token][half * COLUMNS + column]);
#pragma unroll
        for (int from = 0; from < SPLITS; from++) {
          Four sums = SPLITS == 1 ? *own : *in_block(own, from);
#pragma unroll
          for (int index = 0; index < 4; index++) y[half].value[index] += sums.value[index];
        }
      }
      if constexpr (GLU != no_glu)
#pragma unroll
        for (int index = 0; index < 4; index++)
          y[0].value[index] = apply_glu(y[0].value[index], y[1].value[index]);
      if (first_column + column < OUTPUTS) {
        *reinterpret_cast<u64*>(output + i64(shared.targets[token]) * OUTPUTS + first_column +
                                column) = pack_four<DTYPE>(y[0]);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
#if SPLITS > 1
    __cluster_dims__(SPLITS, 1, 1)
#endif
        wgmma_gemm(const Chunk* x, const Chunk* values, const u8* scales, const u8* zeros,
                   const float* row_scales, const u16* bias, const int* assignments,
                   const int* counts, u16* output, int tokens) {
  // For the experts' second GEMM the groups are two kernels old, so its weights can be on their
  // way.
  if constexpr (EXPERTS && GLU != no_glu) wait_for_inputs();
  // Blocks that run together share tiles of the weight, or with experts, the tokens.
  int const tile = blockIdx.x / SPLITS, first = tile * TOKENS;
  Work const work =
      EXPERTS ? find_work(counts) : Work{0, smaller(tokens - first, TOKENS), first, first};
  if (work.count == 0) return wait_for_inputs();

  Block const block{*reinterpret_cast<Shared*>(shared_memory()),
                    {values, scales, zeros, row_scales, bias},
                    x,
                    assignments + i64(work.expert) * tokens + work.first,
                    work,
                    (EXPERTS ? tile : int(blockIdx.y)) * COLUMNS,
                    int(blockIdx.x % SPLITS)};
  block.multiply_narrowest();
  SPLITS == 1 ? __syncthreads() : cluster_sync();
  block.store(output);
  // No block may leave while another reads its shared memory.
  if constexpr (SPLITS > 1) cluster_sync();
}
