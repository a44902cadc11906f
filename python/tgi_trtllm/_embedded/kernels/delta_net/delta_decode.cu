// Gated DeltaNet for decode tiles, from the convolution to the gated norm. See recurrent.py.
//
// A block keeps one value head's state in registers, and takes two tokens in a round: usually the
// last step's, which it replays, and its own. The blocks of a cluster have the same key head.
//
// Constants: DTYPE, KEY_HEADS, the CLUSTER's size, TAPS, RING, PREFILL and L2_EPS.
#include "cuda/helpers.cuh"

constexpr int DIM = 128, HEADS = KEY_HEADS * CLUSTER, KEYS = KEY_HEADS * DIM;
constexpr int CHANNELS = 2 * KEYS + HEADS * DIM;
constexpr int STRIDE = CHANNELS + HEADS * DIM, RING_STRIDE = CHANNELS + 2 * HEADS;
// Each token of a round has a warp for each of these, with four channels in a lane.
enum Part { query, key, value, gate };

struct Shared {
  struct {
    Four parts[3][DIM / 4], output[DIM / 4];
    float strength, decay;
  } tokens[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && THREADS == 256);

DEVICE Four unpack_four(u64 values) {
  u32 const low = values, high = values >> 32;
  return {unpack<DTYPE>(low, 0), unpack<DTYPE>(low, 1), unpack<DTYPE>(high, 0),
          unpack<DTYPE>(high, 1)};
}

DEVICE u64 load_four(u16 const* source) { return *reinterpret_cast<u64 const*>(source); }

template <int LANES>
DEVICE float sum_of_lanes(float own) {
#pragma unroll
  for (int other = 1; other < LANES; other *= 2) own += __shfl_xor_sync(ALL_LANES, own, other);
  return own;
}

DEVICE float dot(Four a, Four b, float sum = 0) {
#pragma unroll
  for (int index = 0; index < 4; index++) sum += a.value[index] * b.value[index];
  return sum;
}

// Eight lanes share four rows, and each has four columns of every 32.
struct State {
  Four rows[4][4];

  static DEVICE int offset(int row, int part) {
    return (threadIdx.x / 8 * 4 + row) * (DIM / 4) + 8 * part + threadIdx.x % 8;
  }

  DEVICE void load(Four const* saved) {
#pragma unroll
    for (int index = 0; index < 16; index++)
      rows[index / 4][index % 4] = saved[offset(index / 4, index % 4)];
  }

  DEVICE void save(Four* saved) const {
#pragma unroll
    for (int index = 0; index < 16; index++)
      saved[offset(index / 4, index % 4)] = rows[index / 4][index % 4];
  }

  DEVICE Four times(Four const* vector) const {
    Four sums{};
#pragma unroll
    for (int part = 0; part < 4; part++) {
      Four const columns = vector[8 * part + threadIdx.x % 8];
#pragma unroll
      for (int row = 0; row < 4; row++)
        sums.value[row] = dot(rows[row][part], columns, sums.value[row]);
    }
#pragma unroll
    for (float& sum : sums.value) sum = sum_of_lanes<8>(sum);
    return sums;
  }

  DEVICE void update(Four const* keys, Four values, float strength, float decay) {
    Four const recalled = times(keys);
#pragma unroll
    for (int part = 0; part < 4; part++) {
      Four const columns = keys[8 * part + threadIdx.x % 8];
#pragma unroll
      for (int index = 0; index < 16; index++) {
        float const delta =
            strength * (values.value[index / 4] - decay * recalled.value[index / 4]);
        float& entry = rows[index / 4][part].value[index % 4];
        entry = entry * decay + delta * columns.value[index % 4];
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
#if CLUSTER > 1
    __cluster_dims__(CLUSTER, 1, 1)
#endif
        delta_decode(u16 const* qkvz, u16 const* gates, u16 const* convolution,
                     float const* decay_rate, float const* decay_bias, u16 const* norm_weight,
                     Four* states, u16* rings, u16* output, i64 const* tiles, i64 const* slots,
                     i64 const* positions, i64 const* runs, int tokens, int tile_count, float eps) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  int const head = blockIdx.x, part = threadIdx.x / 32 % 4, turn = threadIdx.x / 128;
  // A large graph has far more tiles than a step uses, and its padding comes last.
#pragma unroll 1
  for (int tile = blockIdx.y; tile < tile_count; tile += gridDim.y) {
    int const first = tiles[2 * tile], tile_tokens = tiles[2 * tile + 1];
    i64 const entry = runs[first];
    int const resume = runs[tokens + first], count = runs[2 * tokens + first];
    int const first_position = positions[first], end = first_position + count;
    // A sequence's first tile does the work of all its tiles.
    bool const follows = (slots[larger(first - 1, 0)] == slots[first]) & (first > 0);
    if (tile_tokens == 0) break;
    if (follows) continue;

    int const start = resume == PREFILL ? first_position : resume;
    Four* const saved = states + (entry * HEADS + head) * (DIM * DIM / 4);
    State state{};
    // The state is a step old, so it is on its way while the kernel before is still finishing.
    if (start > 0) state.load(saved);
    int const channel =
        4 * lane() + (part < value ? part * KEYS + head / CLUSTER * DIM
                                   : 2 * KEYS + ((part - value) * HEADS + head) * DIM);
    u64 weights[TAPS];
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) {
      weights[tap] = load_four(part == gate ? norm_weight + 4 * lane()
                                            : convolution + tap * CHANNELS + channel);
    }
    float const rate = decay_rate[head], bias = decay_bias[head];
    auto in_ring = [&](u32 position) {
      return rings + (entry * RING + position % RING) * RING_STRIDE;
    };
    auto token = [&](int position) { return i64(first + position - first_position); };
    auto inputs = [&](int position) {
      return position < first_position ? in_ring(position) : qkvz + token(position) * STRIDE;
    };
    auto logits = [&](int position) {
      return position < first_position ? in_ring(position) + CHANNELS
                                       : gates + token(position) * 2 * HEADS;
    };
    wait_for_inputs();

#pragma unroll 1
    for (int round = start; round < end; round += 2) {
      int const position = smaller(round + turn, end - 1);
      auto& own = shared.tokens[turn];
      u64 output_gates;
      if (part == gate) {
        output_gates = load_four(inputs(larger(position, first_position)) + channel);
        float const strength = unpack<DTYPE>(logits(position)[head], 0);
        float const decay = unpack<DTYPE>(logits(position)[HEADS + head], 0) + bias;
        own.strength = sigmoid(strength);
        own.decay = expf(-rate * (fmaxf(decay, 0) + log1pf(expf(-fabsf(decay)))));
      } else {
        u64 window[TAPS];
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++) {
          int const read = position + tap - (TAPS - 1);
          window[tap] = read < 0 ? 0 : load_four(inputs(read) + channel);
        }
        Four mixed{};
#pragma unroll
        for (int index = 0; index < 4; index++) {
          float& sum = mixed.value[index];
#pragma unroll
          for (int tap = 0; tap < TAPS; tap++)
            sum += unpack_four(window[tap]).value[index] * unpack_four(weights[tap]).value[index];
          sum *= sigmoid(sum);
        }
        if (part != value) {
          float const squares = sum_of_lanes<32>(dot(mixed, mixed)) + L2_EPS;
#pragma unroll
          for (float& one : mixed.value) one *= rsqrtf(part == query ? squares * DIM : squares);
        }
        own.parts[part][lane()] = mixed;
      }
      __syncthreads();
#pragma unroll 1
      for (int next = round; next < smaller(round + 2, end); next++) {
        auto& step = shared.tokens[next - round];
        if (next == first_position && next > start) state.save(saved);
        state.update(step.parts[key], step.parts[value][threadIdx.x / 8], step.strength,
                     step.decay);
        if (next >= first_position) step.output[threadIdx.x / 8] = state.times(step.parts[query]);
      }
      __syncthreads();
      if (part == gate && position == round + turn && position >= first_position) {
        Four result = own.output[lane()];
        float const size = rsqrtf(sum_of_lanes<32>(dot(result, result)) / DIM + eps);
#pragma unroll
        for (int index = 0; index < 4; index++) {
          float const z = unpack_four(output_gates).value[index];
          result.value[index] *= size * unpack_four(weights[0]).value[index] * z * sigmoid(z);
        }
        reinterpret_cast<u64*>(output + (token(position) * HEADS + head) * DIM)[lane()] =
            pack_four<DTYPE>(result);
      }
    }
    if (resume == PREFILL) state.save(saved);

    // The key head's part of the ring is overwritten only once all its readers are done.
    if constexpr (CLUSTER > 1) cluster_sync_without_memory();
    for (int position = larger(first_position, end - RING) + turn; position < end; position += 2) {
      if (part == gate && lane() < 2) {
        int const index = lane() * HEADS + head;
        in_ring(position)[CHANNELS + index] = logits(position)[index];
      } else if (part == value || (part < value && head % CLUSTER == 0)) {
        *reinterpret_cast<u64*>(in_ring(position) + channel) =
            load_four(inputs(position) + channel);
      }
    }
  }
  wait_for_inputs();
}
