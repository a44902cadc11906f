// GEMV on the tensor cores: a matmul of up to 8 tokens, with the norm before it and the GLU or
// the residual addition after it.
//
// Blocks are persistent: each takes tile after tile of rows, and its loads run on from one into the
// next.
//
// Constants: those of mma_step.cuh; DEPTH, the steps by which loads run ahead; HOLDS, whether the
// inputs stay in registers, which a norm needs; NORM, ADD, ROUTING and TOP_K.
#include "matmul/mma_step.cuh"

// Each is the chunks of the norm's weight for an octet of inputs.
enum Norm { no_norm, norm_16_bits, norm_float32 };
// With experts, a row of the grid is one assignment, or one token whose experts are summed.
enum Routing { no_experts, each_expert, summed_experts };

constexpr int SOURCES = ROUTING == summed_experts ? TOP_K : 1;
constexpr int TOKENS = 8, RESULTS = ceil_div(TOKENS * COLUMNS, THREADS);  // Of a thread.
static_assert(WARPS == SOURCES * PARTS);
static_assert(DEPTH <= STEPS && (HOLDS || NORM == no_norm));

struct Shared {
  float sums[2][WARPS][TOKENS][ROWS + 4];  // Tiles use the two in turn.
  float squares[WARPS][TOKENS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The norm's weight for an octet of inputs.
struct Gains {
  Chunk chunks[larger(NORM, 1)];

  DEVICE void load(Chunk const* norm_weight, int step, int octet) {
#pragma unroll
    for (int index = 0; index < NORM; index++) {
      chunks[index] =
          norm_weight[(is_inside(step) ? own_chunk(step) * OCTETS + octet : 0) * NORM + index];
    }
  }
};
// If there are registers for it, it is loaded while the kernel before still runs.
constexpr bool HOLDS_GAINS =
    NORM == norm_16_bits && STEPS * OCTETS <= 8 && OWN_ROWS == 2 && DEPTH <= 4;

// Multiplies a token's inputs by the norm's weight, and returns the factor that its sums still
// need.
DEVICE float apply_norm(Chunk (&x)[STEPS][OCTETS], Gains (&gains)[STEPS][OCTETS],
                        Chunk const* norm_weight, float eps, Shared& shared) {
  float products[4] = {};
#pragma unroll
  for (auto& step : x) {
#pragma unroll
    for (Chunk& octet : step) {
#pragma unroll
      for (int pair = 0; pair < 4; pair += 2) {
        mma<DTYPE>(products, {octet.word[pair], 0, octet.word[pair + 1], 0}, octet.word[pair],
                   octet.word[pair + 1]);
      }
    }
  }
  // The diagonal has each token's product with itself.
  if (member() == quad() / 2)
    shared.squares[threadIdx.x / 32][quad()] = quad() % 2 ? products[1] : products[0];
  auto inverse_rms = [&] {
    __syncthreads();
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) total += shared.squares[warp][quad()];
    return rsqrtf(total / INPUTS + eps);
  };
  // float16 could overflow, so it takes that factor's power of two first.
  float const early = IS_BF16 ? 1 : inverse_rms(),
              range = __uint_as_float(__float_as_uint(early) & 0x7f800000);
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
      if constexpr (!HOLDS_GAINS) gains[step][octet].load(norm_weight, step, octet);
      Chunk const* weight = gains[step][octet].chunks;
#pragma unroll
      for (int pair = 0; pair < 4; pair++) {
        u32& values = x[step][octet].word[pair];
        auto exact = [&](int index) {
          return unpack<DTYPE>(values, index) * range *
                 __uint_as_float(weight[pair / 2].word[pair % 2 * 2 + index]);
        };
        if constexpr (NORM == norm_float32) {
          values = pack<DTYPE>(exact(0), exact(1));
        } else {
          values = multiply(IS_BF16 ? values : multiply(values, pack<DTYPE>(range, range)),
                            weight[0].word[pair]);
        }
      }
    }
  }
  return IS_BF16 ? inverse_rms() : early / range;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    mma_gemv(Chunk const* x, Chunk const* norm_weight, Chunk const* values, u8 const* scales,
             u8 const* zeros, float const* row_scales, u16 const* bias, int const* experts,
             float const* shares, u16* output, int tokens, float eps) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  Weight const weight{values, scales, zeros, row_scales, bias};
  int const warp = threadIdx.x / 32;

  constexpr int NORM_CHUNKS = INPUTS / 8 * NORM;
  Gains gains[STEPS][OCTETS];
  if constexpr (HOLDS_GAINS) {
#pragma unroll
    for (int step = 0; step < STEPS; step++)
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++)
        gains[step][octet].load(norm_weight, step, octet);
  } else {
#pragma unroll
    for (int first = 0; first < NORM_CHUNKS; first += THREADS * 8)
      prefetch(norm_weight + smaller(first + threadIdx.x * 8, NORM_CHUNKS - 1));
  }
  // Where experts are summed, the routing is two kernels old.
  if constexpr (ROUTING == each_expert) wait_for_inputs();
  int const assignment = blockIdx.y * SOURCES + warp / PARTS;
  int const expert = ROUTING == no_experts ? 0 : experts[assignment];
  if (expert < 0) return wait_for_inputs();

  Stage stages[DEPTH];
  auto fetch = [&](int tile, int step) { stages[step % DEPTH].fetch(weight, expert, tile, step); };
  RowTerms terms[OWN_ROWS];
  auto fetch_terms = [&](int tile) {
#pragma unroll
    for (int index = 0; index < OWN_ROWS; index++)
      terms[index] = weight.terms(weight_row(expert, tile, 8 * index + quad()));
  };
#pragma unroll
  for (int step = 0; step < DEPTH; step++) fetch(blockIdx.x, step);
  fetch_terms(blockIdx.x);
  float const share = ROUTING == summed_experts ? shares[assignment] : 1;
  if constexpr (ROUTING != each_expert) wait_for_inputs();

  // Past the end, tokens repeat the last one, and their results are not stored.
  x += (ROUTING == no_experts    ? smaller(quad(), tokens - 1)
        : ROUTING == each_expert ? assignment / TOP_K
                                 : assignment) *
       (INPUTS / 8);
  Chunk held[STEPS][OCTETS];
  if constexpr (HOLDS) {
#pragma unroll
    for (int step = 0; step < STEPS; step++)
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++) held[step][octet] = load_octet(x, step, octet);
  }
  // A thread has one token's inputs, and two others' sums.
  float token_scales[2] = {1, 1};
  if constexpr (NORM != no_norm) {
    float own = apply_norm(held, gains, norm_weight, eps, shared);
#pragma unroll
    for (int odd = 0; odd < 2; odd++)
      token_scales[odd] = __shfl_sync(ALL_LANES, own, 4 * (2 * member() + odd));
  }
#pragma unroll 1
  for (int tile = blockIdx.x, turn = 0; tile < TILES; tile += gridDim.x, turn ^= 1) {
    int const next = tile + gridDim.x;
    auto is_stored = [&](int result) {
      return result / COLUMNS < tokens && tile * COLUMNS + result % COLUMNS < OUTPUTS;
    };
    auto target = [&](int result) {
      return output + (blockIdx.y + result / COLUMNS) * OUTPUTS + tile * COLUMNS + result % COLUMNS;
    };
    u32 residuals[RESULTS] = {};
#pragma unroll
    for (int index = 0; index < RESULTS; index++)
      if (int result = index * THREADS + threadIdx.x; ADD && is_stored(result))
        residuals[index] = *target(result);

    float sums[1][OWN_ROWS / 2][4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++) {
        Chunk const right[1] = {HOLDS ? held[step][octet] : load_octet(x, step, octet)};
        stages[step % DEPTH].multiply(sums, octet, right);
      }
      if (step + DEPTH < STEPS)
        fetch(tile, step + DEPTH);
      else if (next < TILES)
        fetch(next, step % DEPTH);
    }
#pragma unroll
    for (int index = 0; index < OWN_ROWS; index++) {
#pragma unroll
      for (int odd = 0; odd < 2; odd++) {
        float sum =
            sums[0][index / 2][index % 2 * 2 + odd] * terms[index].scale() * token_scales[odd];
        shared.sums[turn][warp][2 * member() + odd][8 * index + quad()] =
            share * (warp % PARTS ? sum : sum + terms[index].bias());
      }
    }
    if (next < TILES) fetch_terms(next);
    __syncthreads();
#pragma unroll
    for (int index = 0; index < RESULTS; index++) {
      int result = index * THREADS + threadIdx.x;
      if (!is_stored(result)) continue;
      float y[2] = {};
#pragma unroll
      for (int half = 0; half < HALVES; half++) {
#pragma unroll
        for (int from = 0; from < WARPS; from++)
          y[half] += shared.sums[turn][from][result / COLUMNS][half * COLUMNS + result % COLUMNS];
      }
      *target(result) = pack<DTYPE>(
          (GLU == no_glu ? y[0] : apply_glu(y[0], y[1])) + unpack<DTYPE>(residuals[index], 0), 0);
    }
  }
}
