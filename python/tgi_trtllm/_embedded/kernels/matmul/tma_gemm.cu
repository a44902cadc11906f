// GEMM for Hopper, with the GLU or the residual addition after it.
//
// Blocks are persistent. Two warps have the TMA fill rings of weights and of inputs, and two or
// three warpgroups multiply 64 rows of the weight each. The weight is wgmma's left operand, so that
// it can be widened in registers, and so that a tile can be as wide as suits the batch. The two
// blocks of a cluster have the same tokens, and share their copies. A last wave of tiles that would
// not fill the GPU has its inputs split (split-K), and the last split adds up the parts.
//
// Constants: those of weight.cuh; the CLUSTER's size; the WIDTHS of a tile, in tokens; and the
// blocks that are RESIDENT on a multiprocessor.
#include "cuda/helpers.cuh"
#include "cuda/ring.cuh"
#include "cuda/tile.cuh"
#include "cuda/wgmma.cuh"
#include "matmul/weight.cuh"

constexpr int CONSUMERS = THREADS / WARPGROUP - 1, ROWS = 64 * CONSUMERS, OWN_COLUMNS = 64 / HALVES;
constexpr int CLUSTER_TILES = ceil_div(OUTPUTS * HALVES, ROWS* CLUSTER);
constexpr Type OPERAND = ENCODING == w8a8 ? float8_e4m3fn : DTYPE;
// A slab is 128 bytes of each row. One of narrower weights lasts for several of the inputs.
constexpr int SLAB_INPUTS = 8 * CHUNK_VALUES, SLABS = ceil_div(INPUTS, SLAB_INPUTS);
constexpr int STAGES = IS_WIDENED ? 16 / BITS : 1;
constexpr bool HAS_ROOM = RESIDENT * CONSUMERS == 2;
constexpr int OWN_BARRIER = 1;
using Weights = Tile<ROWS>;

template <int WIDTH>
struct Shared {
  static constexpr int STAGED_BYTES = smaller(WIDTH * OWN_COLUMNS * 2, 16 * 1024);
  static constexpr int ROOM = SHARED_BYTES - CONSUMERS * (STAGED_BYTES + 4 * WIDTH) - 512;
  static constexpr int WEIGHT_SLOTS = larger(ROOM / (128 * (ROWS + STAGES * WIDTH)), 2);
  static constexpr int INPUT_SLOTS =
      smaller((ROOM / 128 - WEIGHT_SLOTS * ROWS) / WIDTH, STAGES* WEIGHT_SLOTS);

  u8 weights[WEIGHT_SLOTS][ROWS * 128];
  u8 inputs[INPUT_SLOTS][WIDTH * 128];
  u8 results[CONSUMERS][STAGED_BYTES];
  float token_scales[CONSUMERS][WIDTH];
  Ring<WEIGHT_SLOTS> weight_ring;
  Ring<INPUT_SLOTS, CLUSTER> input_ring;
};

struct Arguments {
  TensorMap const &x, &values, &output;
  Weight weight;
  float const* token_scales;
  Four* parts;
  int* arrivals;
  int tokens, band, whole_tiles, splits;
  bool adds;
};

struct Job {
  int row_tile, first_token, first_slab, end_slab;
  int split_tile, split;  // A tile that is whole counts as negative.
};

template <int WIDTH>
struct Block {
  static_assert(sizeof(Shared<WIDTH>) <= SHARED_BYTES && WIDTH % 32 == 0);
  using Inputs = Tile<WIDTH>;

  Shared<WIDTH>& shared;
  Arguments const& arguments;
  int const token_tiles = ceil_div(arguments.tokens, WIDTH);
  int const jobs = arguments.whole_tiles +
                   (token_tiles * CLUSTER_TILES - arguments.whole_tiles) * arguments.splits;
  int const first_job = blockIdx.x / CLUSTER, stride = gridDim.x / CLUSTER;

  // A band of tokens stays in the L2 cache while all rows of the weight pass by.
  DEVICE Job job(u32 number) const {
    int const late = number - arguments.whole_tiles, splits = late < 0 ? 1 : arguments.splits;
    int const split = u32(late) % splits, split_tile = splits == 1 ? -1 : u32(late) / splits;
    u32 const tile = splits == 1 ? number : arguments.whole_tiles + split_tile;
    u32 const first = tile / CLUSTER_TILES / arguments.band * arguments.band;
    u32 const size = smaller(arguments.band, token_tiles - first);
    u32 const index = tile - first * CLUSTER_TILES, rank = blockIdx.x % CLUSTER;
    return {int(index / size * CLUSTER + rank), int(first + index % size) * WIDTH,
            int(u32(SLABS * split) / splits),   int(u32(SLABS * (split + 1)) / splits),
            int(split_tile * CLUSTER + rank),   split};
  }

  // With a GLU, eight gates and their eight ups take turns, so that a thread gets one of each.
  DEVICE void copy_weights() const {
    auto& ring = shared.weight_ring;
    for (u32 number = first_job, item = 0; number < jobs; number += stride) {
      Job const own = job(number);
#pragma unroll 1
      for (int slab = own.first_slab; slab < own.end_slab; slab++, item++) {
        u32 const slot = shared_address(shared.weights[ring.claim(item)]);
        if (lane()) continue;
        ring.publish(item, ROWS * 128);
        copy_box(slot, arguments.values, {slab * 128, 0, 0, own.row_tile * (ROWS / HALVES / 8)},
                 ring.full(item));
      }
    }
  }

  DEVICE void copy_inputs() const {
    auto& ring = shared.input_ring;
    int const share = blockIdx.x % CLUSTER * (WIDTH / CLUSTER);
    prefetch_map(arguments.x);
    prefetch_map(arguments.output);
    for (u32 number = first_job, item = 0; number < jobs; number += stride) {
      Job const own = job(number);
      if (item == 0) wait_for_inputs();
#pragma unroll 1
      for (int slab = own.first_slab * STAGES; slab < own.end_slab * STAGES; slab++, item++) {
        u32 const slot = shared_address(shared.inputs[ring.claim(item)]);
        if (lane()) continue;
        ring.publish(item, WIDTH * 128);
        copy_box<CLUSTER>(slot + share * 128, arguments.x,
                          {slab * 128, own.first_token + share, 0, 0}, ring.full(item));
      }
    }
  }

  // One of a thread's two rows of the weight. Past the end, they repeat the last one.
  DEVICE int weight_row(Job job, int index) const {
    int const warp = threadIdx.x / 32 - WARPGROUP / 32;
    int const column = (job.row_tile * ROWS + warp * 16) / HALVES + quad();
    return GLU == no_glu ? smaller(column + 8 * index, OUTPUTS - 1)
                         : smaller(column, OUTPUTS - 1) + index * OUTPUTS;
  }

  DEVICE void multiply_slab(float (&sums)[WIDTH / 2], int consumer, u32 item, bool adds,
                            Scales<SLAB_INPUTS> const (&scales)[2]) const {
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
    constexpr bool AHEAD = HAS_ROOM && WIDTH < 256;
#pragma unroll
    for (int stage = 0; stage < STAGES; stage++) {
      u32 left[4][4];
      if constexpr (IS_WIDENED) {
        if (stage == 0 || !AHEAD) load_chunks(stage);
#pragma unroll
        for (int pair = 0; pair < 16; pair++) {
          int const row = pair % 2, column = pair / 2 * 8;
          left[pair / 4][pair % 4] =
              widen(chunks[row][column / CHUNK_VALUES], column % CHUNK_VALUES / 8, member(),
                    scales[row].at(64 * stage + column));
        }
        if (AHEAD && stage + 1 < STAGES) load_chunks(stage + 1);
#pragma unroll
        for (auto& step : left) pin(step);
      }
      u32 const input = item * STAGES + stage;
      u32 const inputs = shared_address(shared.inputs[shared.input_ring.read(input)]);
      wgmma_begin();
#pragma unroll
      for (int step = 0; step < 4; step++) {
        u64 const right = Inputs::columns(inputs, step);
        if constexpr (IS_WIDENED) {
          wgmma<OPERAND, false>(sums, left[step], right, adds || stage || step);
        } else {
          wgmma<OPERAND>(sums, Weights::columns(shared_address(weights), step), right,
                         adds || step);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      shared.input_ring.release(input - 1, adds || stage);
    }
    IS_WIDENED ? shared.weight_ring.release(item) : shared.weight_ring.release(item - 1, adds);
  }

  // Returns whether this split is the last, and so has the whole sums. The others are in earlier
  // blocks, which the GPU starts first, so waiting for them is safe.
  DEVICE bool add_up(float (&sums)[WIDTH / 2], int consumer, Job job) const {
    constexpr int FOURS = WIDTH / 8, AT_ONCE = larger((HAS_ROOM ? 128 : 64) / WIDTH, 1);
    int const owner = job.split_tile * CONSUMERS + consumer, others = arguments.splits - 1;
    Four* const parts =
        arguments.parts + (owner * others * FOURS * WARPGROUP + threadIdx.x % WARPGROUP);
    auto part = [&](int split, int four) -> Four& {
      return (parts + split * FOURS * WARPGROUP)[four * WARPGROUP];
    };
    bool const counts = threadIdx.x % WARPGROUP == 0;
    if (job.split < others) {
#pragma unroll
      for (int at = 0; at < WIDTH / 2; at += 4)
        part(job.split, at / 4) = {sums[at], sums[at + 1], sums[at + 2], sums[at + 3]};
      barrier_sync(OWN_BARRIER + consumer, WARPGROUP);
      if (counts) count_up(arguments.arrivals + owner);
      return false;
    }
    if (counts) wait_for_count(arguments.arrivals + owner, others);
    barrier_sync(OWN_BARRIER + consumer, WARPGROUP);
#pragma unroll 1
    for (int first = 0; first < others; first += AT_ONCE) {
#pragma unroll
      for (int index = 0; index < AT_ONCE * FOURS; index++) {
        int const split = first + index / FOURS;
        Four const terms = split < others ? part(split, index % FOURS) : Four{};
#pragma unroll
        for (int at = 0; at < 4; at++) sums[index % FOURS * 4 + at] += terms.value[at];
      }
    }
    return true;
  }

  // Transposes the results into shared memory, from where the TMA stores those that are inside.
  DEVICE void store(float (&sums)[WIDTH / 2], int consumer, Job job,
                    RowTerms const (&terms)[2]) const {
    constexpr int ROW_BYTES = 2 * OWN_COLUMNS,
                  ROUNDS = ceil_div(WIDTH * ROW_BYTES, sizeof(shared.results[0]));
    constexpr int TOKENS = WIDTH / ROUNDS, AT_ONCE = 16 * HALVES;
    u32 const staged = shared_address(shared.results[consumer]);
    bool const stores = threadIdx.x % WARPGROUP == 0;
    float const row_scales[2] = {terms[0].scale(), terms[1].scale()};
    float const biases[2] = {terms[0].bias(), terms[1].bias()};
    auto scaled = [&](int token, int index) {
      float sum = sums[token / 8 * 4 + 2 * index + token % 2];
      if constexpr (ENCODING == w8a8) sum *= shared.token_scales[consumer][token + 2 * member()];
      return sum * row_scales[index] + biases[index];
    };
    auto result = [&](int token, int index) {
      return GLU == no_glu ? scaled(token, index) : apply_glu(scaled(token, 0), scaled(token, 1));
    };
    // A lane gives the address of one token's eight outputs.
    u32 const warp = threadIdx.x % WARPGROUP / 32;
    u32 own = GLU == no_glu
                  ? (lane() / 16 * 8 + lane() % 8) * ROW_BYTES + (2 * warp + lane() / 8 % 2) * 16
                  : lane() * ROW_BYTES + warp * 16;
    own ^= own / 128 % (ROW_BYTES / 16) * 16;
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      if (stores) wait_for_stores();
      barrier_sync(OWN_BARRIER + consumer, WARPGROUP);
      u32 pairs[TOKENS / AT_ONCE][4];
#pragma unroll
      for (int pair = 0; pair < TOKENS / AT_ONCE * 4; pair++) {
        int const token = round * TOKENS + pair * HALVES / 2 * 8;
        pairs[pair / 4][pair % 4] =
            pack<DTYPE>(result(token, pair % 2), result(token + 1, pair % 2));
      }
#pragma unroll
      for (int part = 0; part < TOKENS / AT_ONCE; part++)
        store_transposed(staged + own + part * AT_ONCE * ROW_BYTES, pairs[part]);
      fence_shared_stores();
      barrier_sync(OWN_BARRIER + consumer, WARPGROUP);
      if (stores) {
        store_box(staged, arguments.output,
                  {(job.row_tile * CONSUMERS + consumer) * OWN_COLUMNS,
                   job.first_token + round * TOKENS, 0, 0},
                  arguments.adds);
      }
    }
  }

  DEVICE void consume(int consumer) const {
    Scales<SLAB_INPUTS> scales[2], next_scales[2];
    auto load_scales = [&](Job job, int done) {
      int const slab = job.first_slab + done;
#pragma unroll
      for (int index = 0; index < 2; index++)
        next_scales[index].load(arguments.weight, weight_row(job, index), slab * SLAB_INPUTS);
    };
    load_scales(job(first_job), 0);
    wait_for_inputs();
#pragma unroll 1
    for (u32 number = first_job, item = 0; number < jobs; number += stride) {
      Job const own = job(number);
      RowTerms const terms[2] = {arguments.weight.terms(weight_row(own, 0)),
                                 arguments.weight.terms(weight_row(own, 1))};
      constexpr int LOADS = ENCODING == w8a8 ? ceil_div(WIDTH, WARPGROUP) : 0;
      auto own_token = [](int load) {
        return smaller(load * WARPGROUP + threadIdx.x % WARPGROUP, WIDTH - 1);
      };
      u32 token_scales[2];
#pragma unroll
      for (int load = 0; load < LOADS; load++) {
        token_scales[load] =
            load_early<4>(arguments.token_scales +
                          smaller(own.first_token + own_token(load), arguments.tokens - 1));
      }
      float sums[WIDTH / 2];
#pragma unroll 1
      for (int slab = own.first_slab; slab < own.end_slab; slab++, item++) {
        scales[0] = next_scales[0], scales[1] = next_scales[1];
        load_scales(own, slab + 1 - own.first_slab);
        multiply_slab(sums, consumer, item, slab > own.first_slab, scales);
      }
      if (number + stride < jobs) load_scales(job(number + stride), 0);
#pragma unroll
      for (int load = 0; load < LOADS; load++)
        shared.token_scales[consumer][own_token(load)] = __uint_as_float(token_scales[load]);
      wgmma_wait<0>();
      pin(sums);
      shared.input_ring.release(item * STAGES - 1);
      if constexpr (!IS_WIDENED) shared.weight_ring.release(item - 1);
      if (own.split_tile < 0 || add_up(sums, consumer, own)) store(sums, consumer, own, terms);
    }
    if (threadIdx.x % WARPGROUP == 0) wait_for_stores();
  }

  DEVICE void run() const {
    shared.weight_ring.init(1, CONSUMERS * WARPGROUP / 32);
    shared.input_ring.init(1, CONSUMERS * WARPGROUP / 32);
    cluster_sync();
    int const warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), group = warp / (WARPGROUP / 32);
    if (group == 0) {
      give_up_registers<HAS_ROOM ? 40 : 32>();
      if (warp == 0) copy_weights();
      if (warp == 1) copy_inputs();
    } else {
      take_registers<HAS_ROOM ? 232 : RESIDENT == 1 ? 160 : 104>();
      consume(group - 1);
    }
    // No block may leave while the other can still signal its barriers.
    cluster_sync_without_memory();
  }
};

template <int WIDTH, int... OTHERS>
DEVICE void run(int width, Arguments const& arguments) {
  if constexpr (sizeof...(OTHERS) > 0) {
    if (width != WIDTH) return run<OTHERS...>(width, arguments);
  }
  Block<WIDTH>{*reinterpret_cast<Shared<WIDTH>*>(shared_memory()), arguments}.run();
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) __cluster_dims__(CLUSTER, 1, 1)
    tma_gemm(__grid_constant__ TensorMap const x, __grid_constant__ TensorMap const values,
             __grid_constant__ TensorMap const output, u8 const* scales, u8 const* zeros,
             float const* row_scales, u16 const* bias, float const* token_scales, Four* parts,
             int* arrivals, int tokens, int width, int band, int whole_tiles, int splits,
             int adds) {
  Weight const weight{nullptr, scales, zeros, row_scales, bias};
  run<WIDTHS>(width, {x, values, output, weight, token_scales, parts, arrivals, tokens, band,
                      whole_tiles, splits, bool(adds)});
}
