// Experts that have a few tokens each, with the GLU after them.
//
// A group's inputs stay in registers while its expert's rows pass by. Blocks are persistent, and
// each takes an equal run of all the groups' tiles, so no routing leaves a last wave half empty.
//
// Constants: those of mma_step.cuh and expert_groups.cuh.
#include "matmul/expert_groups.cuh"
#include "matmul/mma_step.cuh"

// A thread adds up one column of the results, for every so many tokens.
constexpr int TOKEN_STRIDE = THREADS / COLUMNS;
static_assert(PARTS == WARPS && TOKENS == 16);

struct Shared {
  // Two blocks that share a multiprocessor have registers for only 8 tokens' inputs. Each thread
  // keeps its own of the other 8 here.
  Chunk inputs[STEPS][OCTETS][THREADS];
  float sums[2][WARPS][TOKENS][ROWS + 4];  // Tiles use the two in turn.
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Block {
  Weight weight;
  Chunk const* x;
  u16* output;
  int turn = 0;

  // For a group of up to SETS times 8 tokens. Loads run a tile ahead.
  template <int SETS>
  DEVICE void multiply(Group group, int const* assignments, int tile, int end) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    Stage stages[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; step++) stages[step].fetch(weight, group.expert, tile, step);
    constexpr int RESULTS = ceil_div(8 * SETS, TOKEN_STRIDE);
    int const column = threadIdx.x % COLUMNS, first_token = threadIdx.x / COLUMNS;
    int targets[RESULTS];
#pragma unroll
    for (int index = 0; index < RESULTS; index++) {
      int const token = smaller(first_token + index * TOKEN_STRIDE, group.count - 1);
      targets[index] = group.target_row(assignments, token) * OUTPUTS + column;
    }
    if constexpr (GLU == no_glu) wait_for_inputs();
    Chunk held[STEPS][OCTETS];
#pragma unroll
    for (int set = SETS - 1; set >= 0; set--) {
      int const token = 8 * set + quad();
      Chunk const* row =
          x + group.source_row(assignments, smaller(token, group.count - 1)) * (INPUTS / 8);
#pragma unroll
      for (int step = 0; step < STEPS; step++) {
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
          (set ? shared.inputs[step][octet][threadIdx.x] : held[step][octet]) =
              token < group.count ? load_octet(row, step, octet) : Chunk{};
        }
      }
    }

#pragma unroll 1
    for (; tile < end; tile++, turn ^= 1) {
      RowTerms terms[HALVES];
#pragma unroll
      for (int half = 0; half < HALVES; half++)
        terms[half] = weight.terms(weight_row(group.expert, tile, half * COLUMNS + column));
      float sums[SETS][OWN_ROWS / 2][4] = {};
#pragma unroll
      for (int step = 0; step < STEPS; step++) {
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
          Chunk right[SETS] = {held[step][octet]};
          if constexpr (SETS == 2) right[1] = shared.inputs[step][octet][threadIdx.x];
          stages[step].multiply(sums, octet, right);
        }
        if (tile + 1 < end) stages[step].fetch(weight, group.expert, tile + 1, step);
      }
#pragma unroll
      for (int own = 0; own < SETS * OWN_ROWS * 2; own++) {
        int const set = own / 2 / OWN_ROWS, index = own / 2 % OWN_ROWS, odd = own % 2;
        shared.sums[turn][threadIdx.x / 32][8 * set + 2 * member() + odd][8 * index + quad()] =
            sums[set][index / 2][index % 2 * 2 + odd];
      }
      __syncthreads();
#pragma unroll
      for (int index = 0; index < RESULTS; index++) {
        int const token = first_token + index * TOKEN_STRIDE;
        if (token >= group.count || tile * COLUMNS + column >= OUTPUTS) continue;
        float y[2] = {};
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
#pragma unroll
          for (int from = 0; from < WARPS; from++)
            y[half] += shared.sums[turn][from][token][half * COLUMNS + column];
          y[half] = y[half] * terms[half].scale() + terms[half].bias();
        }
        output[targets[index] + tile * COLUMNS] =
            pack<DTYPE>(GLU == no_glu ? y[0] : apply_glu(y[0], y[1]), 0);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    grouped_gemv(Chunk const* x, Chunk const* values, u8 const* scales, u8 const* zeros,
                 float const* row_scales, u16 const* bias, int const* assignments,
                 int const* counts, u16* output, int tokens) {
  // For the second matmul the groups are two kernels old, so its weights can be on their way.
  if constexpr (GLU != no_glu) wait_for_inputs();
  Block block{{values, scales, zeros, row_scales, bias}, x, output};
  u64 const tiles = ExpertGroups(counts).size() * TILES;
  int const end = tiles * (blockIdx.x + 1) / gridDim.x;
#pragma unroll 1
  for (int tile = tiles * blockIdx.x / gridDim.x; tile < end; tile += TILES - tile % TILES) {
    Group const group = ExpertGroups(counts)[tile / TILES];
    int const* const own = assignments + group.expert * tokens + group.first;
    int const first = tile % TILES, last = smaller(first + end - tile, TILES);
    group.count <= 8 ? block.multiply<1>(group, own, first, last)
                     : block.multiply<2>(group, own, first, last);
  }
  wait_for_inputs();
}
