// What the kernels' ptx.cuh and CUDA's built-in functions do, as the PTX manual describes it.
#pragma once

#include <array>
#include <bit>
#include <cmath>

#include "threads.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __grid_constant__

#include "cuda/types.cuh"

inline float __uint_as_float(u32 bits) { return std::bit_cast<float>(bits); }
inline u32 __float_as_uint(float value) { return std::bit_cast<u32>(value); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __log2f log2f
inline float fast_tanh(float x) { return tanhf(x); }
inline float fast_exp2(float x) { return exp2f(x); }

template <class T>
T __shfl_sync(u32, T value, int lane) {
  exchange({std::bit_cast<u32>(value)},
           [&](auto posted) { value = std::bit_cast<T>(posted[lane][0]); });
  return value;
}

template <class T>
T __shfl_xor_sync(u32 lanes, T value, int bits) {
  return __shfl_sync(lanes, value, threadIdx.x % 32 ^ bits);
}

inline int __shfl_up_sync(u32 lanes, int value, int distance) {
  int lane = threadIdx.x % 32;
  return __shfl_sync(lanes, value, lane < distance ? lane : lane - distance);
}

inline int __reduce_max_sync(u32, int value) {
  exchange({u32(value)}, [&](auto posted) {
    for (int lane = 0; lane < 32; lane++) value = larger(value, posted[lane][0]);
  });
  return value;
}

inline int __reduce_add_sync(u32, int value) {
  int sum = 0;
  exchange({u32(value)}, [&](auto posted) {
    for (int lane = 0; lane < 32; lane++) sum += posted[lane][0];
  });
  return sum;
}

inline void __syncwarp() {
  exchange({}, [](auto) {});
}

inline bool __any_sync(u32 lanes, bool value) { return __reduce_max_sync(lanes, value); }

inline u8* shared_memory() { return current->own->shared; }
inline u32 shared_address(void const* pointer) {
  return static_cast<u8 const*>(pointer) - shared_memory();
}

inline u32 permute(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int place = 0; place < 4; place++, selector >>= 4) {
    u8 byte = (u64(high) << 32 | low) >> selector % 8 * 8;
    result |= (selector & 8 ? byte / 128 * 255 : byte) << 8 * place;
  }
  return result;
}

inline u32 both_halves(u32 pair, int index) { return u16(pair >> 16 * index) * 0x10001u; }

inline u32 and_or(u32 bits, u32 mask, u32 set) { return bits & mask | set; }

template <Type TYPE>
float unpack(u32 pair, int index) {
  u16 bits = pair >> 16 * index;
  return TYPE == bfloat16 ? __uint_as_float(bits << 16) : float(std::bit_cast<_Float16>(bits));
}

template <Type TYPE>
u32 pack(float first, float second) {
  auto round = [](float value) -> u32 {
    if (TYPE == float16) return std::bit_cast<u16>(_Float16(value));
    u32 bits = __float_as_uint(value);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(first) | round(second) << 16;
}

template <Type TYPE>
u32 pair_fma(u32 a, u32 b, u32 c) {
  auto half = [&](int index) {
    return unpack<TYPE>(a, index) * unpack<TYPE>(b, index) + unpack<TYPE>(c, index);
  };
  return pack<TYPE>(half(0), half(1));
}

inline float fp8_value(u8 code) {
  int exponent = code >> 3 & 15, mantissa = code & 7;
  float size = code % 128 == 127 ? NAN
               : exponent        ? ldexpf(8 + mantissa, exponent - 10)
                                 : ldexpf(mantissa, -9);
  return code & 128 ? -size : size;
}

inline u32 fp8_to_float16_pair(u32 codes, int index = 0) {
  return pack<float16>(fp8_value(codes >> 16 * index), fp8_value(codes >> 16 * index + 8));
}

inline u16 pack_fp8(float first, float second) {
  auto round = [](float value) -> u16 {
    if (std::isnan(value)) return 127;
    float size = fminf(fabsf(value), 448);
    int exponent = size < 0x1p-6f ? -6 : ilogbf(size);
    return (exponent + 6) * 8 + lrintf(ldexpf(size, 3 - exponent)) + 128 * std::signbit(value);
  };
  return round(first) | round(second) << 8;
}

// The values in a register.
template <Type TYPE>
constexpr int PACKED = TYPE == float8_e4m3fn ? 4 : 2;

template <Type TYPE>
float element(u32 word, int index) {
  return TYPE == float8_e4m3fn ? fp8_value(word >> 8 * index) : unpack<TYPE>(word, index);
}

// Element [row, k] of a left operand whose fragments the lanes have posted.
template <Type TYPE>
float fragment_element(u32 (*posted)[6], int row, int k) {
  int word = k / PACKED<TYPE>;
  return element<TYPE>(posted[row % 8 * 4 + word % 4][row / 8 + word / 4 * 2], k % PACKED<TYPE>);
}

template <Type TYPE>
void mma(float (&c)[4], u32 const (&a)[4], u32 b0, u32 b1) {
  exchange({a[0], a[1], a[2], a[3], b0, b1}, [&](auto posted) {
    for (int index = 0; index < 4; index++) {
      int row = threadIdx.x % 32 / 4 + index / 2 * 8, column = threadIdx.x % 4 * 2 + index % 2;
      for (int k = 0; k < 16; k++) {
        c[index] += fragment_element<TYPE>(posted, row, k) *
                    unpack<TYPE>(posted[column * 4 + k % 8 / 2][4 + k / 8], k % 2);
      }
    }
  });
}

template <class T>
T load_aligned(void const* source) {
  if (reinterpret_cast<size_t>(source) % sizeof(T))
    fputs("A load is misaligned.\n", stderr), abort();
  return *static_cast<T const*>(source);
}

inline Chunk load_streaming(void const* source) { return load_aligned<Chunk>(source); }

template <int BYTES>
u32 load_early(void const* source) {
  return BYTES == 1   ? load_aligned<u8>(source)
         : BYTES == 2 ? load_aligned<u16>(source)
                      : load_aligned<u32>(source);
}

inline void copy_async(u32 target, void const* source, bool wanted = true) {
  // Until it is waited for, the target may hold anything.
  memset(shared_memory() + target, 0xff, sizeof(Chunk));
  current->copies.open.push_back([=] {
    *reinterpret_cast<Chunk*>(shared_memory() + target) =
        wanted ? load_aligned<Chunk>(source) : Chunk{};
  });
}

inline void store_transposed(u32 target, u32 const (&pairs)[4]) {
  exchange({pairs[0], pairs[1], pairs[2], pairs[3]}, [&](auto posted) {
    int matrix = threadIdx.x % 32 / 8, column = threadIdx.x % 8;
    for (int row = 0; row < 8; row++) {
      reinterpret_cast<u16*>(shared_memory() + target)[row] =
          posted[row * 4 + column / 2][matrix] >> column % 2 * 16;
    }
  });
}

inline void commit_copies() { current->copies.commit(); }

template <int PENDING>
void wait_for_copies() {
  current->copies.wait(PENDING);
}

inline u32 atomicInc(u32* counter, u32 last) {
  return std::exchange(*counter, *counter >= last ? 0 : *counter + 1);
}

inline bool arrives_last(int* counter, int expected) {
  return (*counter = (*counter + 1) % expected) == 0;
}

inline void count_up(int* counter) { ++*counter; }

inline void wait_for_count(int* counter, int expected) {
  while (*counter != expected) yield();
  *counter = 0;
}

inline void barrier_sync(int id, int threads) { current->own->barriers[id].sync(threads); }
inline void barrier_arrive(int id, int threads) { current->own->barriers[id].arrive(threads); }
inline void __syncthreads() { barrier_sync(0, THREADS); }
inline void cluster_sync() { cluster_barrier.sync(cluster.size() * THREADS); }
inline void cluster_sync_without_memory() { cluster_sync(); }

inline void mbarrier_init(u32 barrier, int arrivals) {
  current->own->mbarriers[barrier] = {arrivals};
}

inline void mbarrier_arrive_expecting(u32 barrier, u32 bytes) {
  current->own->mbarriers.at(barrier).add(1, bytes);
}

inline void mbarrier_arrive(u32 barrier) { mbarrier_arrive_expecting(barrier, 0); }
inline void arrive_after_copies(u32 barrier) {
  commit_copies();
  wait_for_copies<0>();
  mbarrier_arrive(barrier);
}
inline void mbarrier_arrive_in(int rank, u32 barrier) {
  cluster.at(rank).mbarriers.at(barrier).add(1, 0);
}

inline void send_word(int rank, u32 target, u32 word, u32 barrier) {
  memcpy(cluster.at(rank).shared + target, &word, 4);
  cluster.at(rank).mbarriers.at(barrier).add(0, -4);
}

// Calls `visit` with each element's swizzled place, and with its address or null if it is outside.
// The map's fields are in the order of Python's `TensorMap`. Returns the box's elements.
u32 visit_box(u32 start, TensorMap const& map, std::array<int, 4> corner, auto visit) {
  u64 const *sizes = map.fields + 1, *strides = map.fields + 5, *box = map.fields + 8;
  u32 const count = box[0] * box[1] * box[2] * box[3], bytes = map.fields[12] == uint8 ? 1 : 2;
  if (start % 128) fputs("A box is misaligned.\n", stderr), abort();
  for (u32 element = 0; element < count; element++) {
    u64 address = map.fields[0];
    bool inside = true;
    for (u32 axis = 0, rest = element; axis < 4; rest /= box[axis++]) {
      u64 index = i64(corner[axis]) + rest % box[axis];
      inside &= index < sizes[axis];
      address += index * (axis ? strides[axis - 1] : bytes);
    }
    u32 place = start + element * bytes;
    visit(place ^ (place >> 7 & box[0] * bytes / 16 - 1) << 4,
          reinterpret_cast<u8*>(inside ? address : 0));
  }
  return count;
}

template <int BLOCKS = 1>
void copy_box(u32 target, TensorMap const& map, int const (&corner)[4], u32 barrier) {
  for (int rank = 0; rank < BLOCKS; rank++) {
    ThreadBlock& block = BLOCKS == 1 ? *current->own : cluster.at(rank);
    auto copy = [&](u32 place, u8 const* source) { block.shared[place] = source ? *source : 0; };
    block.mbarriers.at(barrier).add(0, -visit_box(target, map, std::to_array(corner), copy));
  }
}

inline void store_box(u32 source, TensorMap const& map, int const (&corner)[4], bool adds) {
  current->stores.open.push_back([=, corner = std::to_array(corner)] {
    visit_box(source, map, corner, [&](u32 place, void* target) {
      if (!target) return;
      u16 &old = *static_cast<u16*>(target), value = load_early<2>(shared_memory() + place);
      old = !adds                        ? value
            : map.fields[12] == bfloat16 ? pair_fma<bfloat16>(old, 0x3f80, value)
                                         : pair_fma<float16>(old, 0x3c00, value);
    });
  });
  current->stores.commit();
}

inline void wait_for_stores() { current->stores.wait(0); }

inline void mbarrier_wait(u32 address, int parity) {
  while (current->own->mbarriers.at(address).phase % 2 == parity) yield();
  // On a GPU, a warp's lanes see a phase together.
  exchange({}, [](auto) {});
}

template <class T>
T const* in_block(T const* pointer, int rank) {
  return reinterpret_cast<T const*>(cluster.at(rank).shared + shared_address(pointer));
}

inline void wgmma_commit() { current->wgmmas.commit(); }

template <int PENDING>
void wgmma_wait() {
  current->wgmmas.wait(PENDING);
  exchange({}, [](auto) {});
}

// These change only timing, or order what one thread already does in order.
inline void wait_for_inputs() {}
inline void prefetch_map(TensorMap const&) {}
inline void prefetch(void const*) {}
inline void fence_async_proxy() {}
inline void wgmma_begin() {}
inline void pin(auto&) {}
inline auto pinned(auto* pointer) { return pointer; }
template <int COUNT>
void give_up_registers() {}
template <int COUNT>
void take_registers() {}
