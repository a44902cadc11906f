// Mixed-input GEMM for Hopper: 16-bit activations times a weight of 4 or 8 bits, with the GLU
// after it. It is for one tile of tokens.
//
// Only wgmma's left operand may come from registers, so that is the weight, widened on its way
// from shared memory, and the result is transposed. The blocks of a cluster split the inputs,
// and add up their results through each other's shared memory.
//
// Constants: those of weight.cuh; the most TOKENS; STEP, the inputs of a stage; AHEAD, the stages
// in flight; and SPLITS.
#include "cuda/helpers.cuh"
#include "cuda/tile.cuh"
#include "cuda/wgmma.cuh"
#include "matmul/weight.cuh"

constexpr int ROWS = THREADS / WARPGROUP * 64, COLUMNS = ROWS / HALVES;
constexpr int STEP_CHUNKS = STEP / CHUNK_VALUES, STEP_OCTETS = STEP / 8;
constexpr int STAGES = ceil_div(INPUTS, STEP), SPLIT_STAGES = ceil_div(STAGES, SPLITS);
// Inputs whose wgmmas are issued together, while the next ones' weights are widened.
constexpr int BATCH = 64;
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
};
static_assert(sizeof(Shared) <= SHARED_BYTES && ENCODING != dense);

struct Block {
  Shared& shared;
  Weight weight;
  Chunk const* x;
  int tokens, first_column, split;

  // Past the end, rows repeat the last one, and their results are not stored.
  DEVICE int weight_row(int row) const {
    return row / COLUMNS * OUTPUTS + smaller(first_column + row % COLUMNS, OUTPUTS - 1);
  }

  // Leaves this split's results in `shared.sums`.
  DEVICE void multiply_tile() const {
    constexpr int WEIGHT_ROWS = THREADS / STEP_CHUNKS, WEIGHT_COPIES = ROWS / WEIGHT_ROWS;
    constexpr int INPUT_ROWS = THREADS / STEP_OCTETS, INPUT_COPIES = ceil_div(TOKENS, INPUT_ROWS);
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

    auto copy_inputs = [&](int stage, int slot) {
      int octet = (first_stage + stage) * STEP_OCTETS + thread % STEP_OCTETS;
      bool inside = stage < stages && (INPUTS % STEP == 0 || octet < INPUTS / 8);
#pragma unroll
      for (int copy = 0; copy < INPUT_COPIES; copy++) {
        int token = copy * INPUT_ROWS + thread / STEP_OCTETS;
        u32 target =
            shared_address(shared.inputs[slot]) + Inputs::offset(token, thread % STEP_OCTETS);
        if (TOKENS % INPUT_ROWS == 0 || token < TOKENS) {
          copy_async(
              target,
              x + (smaller(token, tokens - 1) * (INPUTS / 8) + smaller(octet, INPUTS / 8 - 1)),
              inside && token < tokens);
        }
      }
    };
    wait_for_inputs();
#pragma unroll
    for (int stage = 0; stage < AHEAD; stage++) {
      copy_inputs(stage, stage);
      commit_copies();
    }

    float sums[TOKENS / 2] = {};
#pragma unroll 1
    for (u32 stage = 0; int(stage) < stages; stage++) {
      wait_for_copies<AHEAD - 1>();
      __syncthreads();
      if (int(stage) + AHEAD < stages) {
        copy_weights(stage + AHEAD, (stage + AHEAD) % (AHEAD + 1));
        copy_inputs(stage + AHEAD, (stage + AHEAD) % (AHEAD + 2));
      }
      commit_copies();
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
      for (int own = 0; own < TOKENS / 4; own++) {
        column[(own / 2 * 8 + own % 2) * (ROWS + 4)] =
            sums[own / 2 * 4 + index * 2 + own % 2] * terms[index].scale() + bias;
      }
    }
  }

  DEVICE void store(u16* output) const {
    constexpr int FOURS = COLUMNS / 4;
#pragma unroll 2
    for (int item = split * THREADS + threadIdx.x; item < tokens * FOURS;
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
        *reinterpret_cast<u64*>(output + token * OUTPUTS + first_column + column) =
            pack_four<DTYPE>(y[0]);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
#if SPLITS > 1
    __cluster_dims__(SPLITS, 1, 1)
#endif
        wgmma_gemm(const Chunk* x, const Chunk* values, const u8* scales, const u8* zeros,
                   const float* row_scales, const u16* bias, u16* output, int tokens) {
  Block const block{*reinterpret_cast<Shared*>(shared_memory()),
                    {values, scales, zeros, row_scales, bias},
                    x,
                    tokens,
                    int(blockIdx.y) * COLUMNS,
                    int(blockIdx.x % SPLITS)};
  block.multiply_tile();
  SPLITS == 1 ? __syncthreads() : cluster_sync();
  block.store(output);
  // No block may leave while another reads its shared memory.
  if constexpr (SPLITS > 1) cluster_sync();
}
