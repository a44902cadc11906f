// GEMM for Hopper, with the GLU or the residual addition after it.
//
// Two warps have the TMA fill the rings. The two blocks of a cluster have the same tokens, and
// share their copies. A last wave of tiles that would not fill the GPU has its inputs split
// (split-K), and the last split adds up the parts.
//
// Constants: those of tma_tile.cuh; the CLUSTER's size; and the WIDTHS of a tile, in tokens.
#include "matmul/tma_tile.cuh"

constexpr int CLUSTER_TILES = ceil_div(OUTPUTS * HALVES, ROWS* CLUSTER);
constexpr int TURN_BARRIER = OWN_BARRIER + CONSUMERS;
// Stands for a scale of zero. Sums that are divided by it still fit float32.
constexpr float SMALLEST_UNIT = 0x1p-72f;
static_assert(!SCALES_SUMS || BLOCK_COLUMNS % SLAB_INPUTS == 0);

template <int WIDTH>
struct Shared {
  static constexpr int STAGED_BYTES = smaller(WIDTH * RESULT_BYTES, 16 * 1024);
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
    int const split = u32(late) % splits, split_tile = splits == 1 ? -1 : int(u32(late) / splits);
    u32 const tile = splits == 1 ? number : arguments.whole_tiles + split_tile;
    u32 const first = tile / CLUSTER_TILES / arguments.band * arguments.band;
    u32 const size = smaller(arguments.band, token_tiles - first);
    u32 const index = tile - first * CLUSTER_TILES, rank = blockIdx.x % CLUSTER;
    return {int(index / size * CLUSTER + rank), int(first + index % size) * WIDTH,
            int(u32(SLABS * split) / splits),   int(u32(SLABS * (split + 1)) / splits),
            int(split_tile * CLUSTER + rank),   split};
  }

  DEVICE void copy_weights() const {
    for (u32 number = first_job, item = 0; number < jobs; number += stride) {
      Job const own = job(number);
#pragma unroll 1
      for (int slab = own.first_slab; slab < own.end_slab; slab++, item++)
        copy_slab(shared, arguments.values, item, 0, own.row_tile, slab);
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

  // A thread's sums count in `units`, one for each of its rows, which become the slab's scales.
  // Converting them needs no second set of registers. The warpgroups take turns (ping-pong), so
  // that one multiplies while another converts.
  DEVICE void multiply_scaled_slab(float (&sums)[WIDTH / 2], float (&units)[2], int consumer,
                                   u32 item, bool adds,
                                   Scales<SLAB_INPUTS> const (&scales)[2]) const {
    float ratios[2];
#pragma unroll
    for (int index = 0; index < 2; index++) {
      float const saved = scale_value(scales[index].scales[0]);
      float const scale = fabsf(saved) < SMALLEST_UNIT ? SMALLEST_UNIT : saved;
      ratios[index] = __fdividef(units[index], scale);
      units[index] = scale;
    }
    u32 const weights =
        shared_address(shared.weights[shared.weight_ring.read(item)] + consumer * 64 * 128);
    u32 const inputs = shared_address(shared.inputs[shared.input_ring.read(item)]);
    pin(ratios);
    wgmma_wait<0>();
    shared.input_ring.release(item - 1, adds);
    shared.weight_ring.release(item - 1, adds);
    scale_rows(sums, ratios);
    if (item || consumer) barrier_sync(TURN_BARRIER + consumer, 2 * WARPGROUP);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < 4; step++) {
      wgmma<OPERAND>(sums, Weights::columns(weights, step), Inputs::columns(inputs, step),
                     adds || step);
    }
    wgmma_commit();
    barrier_arrive(TURN_BARRIER + (consumer + 1) % CONSUMERS, 2 * WARPGROUP);
  }

  static DEVICE void scale_rows(float (&sums)[WIDTH / 2], float const (&factors)[2]) {
    pin(sums);
#pragma unroll
    for (int at = 0; at < WIDTH / 2; at++) sums[at] *= factors[at / 2 % 2];
    pin(sums);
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

  // The TMA stores those results that are inside.
  DEVICE void store(float (&sums)[WIDTH / 2], int consumer, Job job,
                    RowTerms const (&terms)[2]) const {
    constexpr int ROUNDS = ceil_div(WIDTH * RESULT_BYTES, sizeof(shared.results[0]));
    constexpr int TOKENS = WIDTH / ROUNDS;
    u32 const staged = shared_address(shared.results[consumer]);
    bool const stores = threadIdx.x % WARPGROUP == 0;
    float const row_scales[2] = {terms[0].scale(), terms[1].scale()};
    float const biases[2] = {terms[0].bias(), terms[1].bias()};
    auto scaled = [&](int token, int index) {
      float sum = sums[token / 8 * 4 + 2 * index + token % 2];
      if constexpr (ENCODING == w8a8) sum *= shared.token_scales[consumer][token + 2 * member()];
      return sum * row_scales[index] + biases[index];
    };
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      if (stores) wait_for_stores();
      barrier_sync(OWN_BARRIER + consumer, WARPGROUP);
      stage_results<TOKENS>(staged, round * TOKENS, scaled);
      fence_async_proxy();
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
        next_scales[index].load(arguments.weight, weight_row(job.row_tile, index),
                                slab * SLAB_INPUTS);
    };
    load_scales(job(first_job), 0);
    wait_for_inputs();
#pragma unroll 1
    for (u32 number = first_job, item = 0; number < jobs; number += stride) {
      Job const own = job(number);
      RowTerms const terms[2] = {arguments.weight.terms(weight_row(own.row_tile, 0)),
                                 arguments.weight.terms(weight_row(own.row_tile, 1))};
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
      float sums[WIDTH / 2], units[2] = {};
#pragma unroll 1
      for (int slab = own.first_slab; slab < own.end_slab; slab++, item++) {
        scales[0] = next_scales[0], scales[1] = next_scales[1];
        load_scales(own, slab + 1 - own.first_slab);
        if constexpr (SCALES_SUMS)
          multiply_scaled_slab(sums, units, consumer, item, slab > own.first_slab, scales);
        else
          multiply_slab<false>(sums, shared, consumer, item, item * STAGES, slab > own.first_slab,
                               scales);
      }
      if (number + stride < jobs) load_scales(job(number + stride), 0);
#pragma unroll
      for (int load = 0; load < LOADS; load++)
        shared.token_scales[consumer][own_token(load)] = __uint_as_float(token_scales[load]);
      finish_slabs(sums, shared, item, item * STAGES);
      if constexpr (SCALES_SUMS) scale_rows(sums, units);
      if (own.split_tile < 0 || add_up(sums, consumer, own)) store(sums, consumer, own, terms);
    }
    if (threadIdx.x % WARPGROUP == 0) wait_for_stores();
  }

  DEVICE void run() const {
    shared.weight_ring.init(1, CONSUMER_WARPS);
    shared.input_ring.init(1, CONSUMER_WARPS);
    cluster_sync();
    take_roles(
        [&](int warp) {
          if (warp == 0) copy_weights();
          if (warp == 1) copy_inputs();
        },
        [&](int consumer) { consume(consumer); });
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
