// One function for each PTX instruction that the kernels use. NVRTC needs no header for them.
#pragma once

#include "cuda/types.cuh"

DEVICE u8* shared_memory() {
  extern __shared__ __align__(1024) u8 bytes[];
  return bytes;
}

DEVICE u32 shared_address(void const* pointer) { return __cvta_generic_to_shared(pointer); }

// See `wait_for_inputs` in launch.py.
DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Arithmetic. A pair is two 16-bit floats, the first in the low half.

// Each nibble of `selector` picks one of the eight bytes, or with 8 added, spreads that byte's
// sign.
DEVICE u32 permute(u32 low, u32 high, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// The assembler folds this into the instruction that reads it.
DEVICE u32 both_halves(u32 pair, int index) {
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(u16(pair >> 16 * index)));
  return pair;
}

// The compiler makes two instructions of this if both operands are constants.
DEVICE u32 and_or(u32 bits, u32 mask, u32 set) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(set));
  return result;
}

template <Type TYPE>
DEVICE u32 pair_fma(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (TYPE == bfloat16)
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  else
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

template <Type TYPE>
DEVICE u32 pack(float first, float second) {
  u32 pair;
  if constexpr (TYPE == bfloat16)
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  else
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

template <Type TYPE>
DEVICE float unpack(u32 pair, int index) {
  if constexpr (TYPE == bfloat16) return __uint_as_float(index ? pair & 0xffff0000 : pair << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(pair >> 16 * index)));
  return value;
}

// From the word's low or high half. Named so, it takes no shift.
DEVICE u32 fp8_to_float16_pair(u32 codes, int index = 0) {
#define WIDEN(HALF)                                                                            \
  asm volatile("{ .reg .b16 low, high; mov.b32 {low, high}, %0; cvt.rn.f16x2.e4m3x2 %0, " HALF \
               "; }"                                                                           \
               : "+r"(codes))
  if (index)
    WIDEN("high");
  else
    WIDEN("low");
#undef WIDEN
  return codes;
}

DEVICE u16 pack_fp8(float first, float second) {
  u16 codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(codes) : "f"(first), "f"(second));
  return codes;
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Off by up to 2^-11 of its size.
DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// [16, 8] += [16, 16] x [16, 8], by one warp.
template <Type TYPE>
DEVICE void mma(float (&c)[4], u32 const (&a)[4], u32 b0, u32 b1) {
#define MMA(T)                                                               \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." T "." T                       \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (TYPE == bfloat16)
    MMA("bf16");
  else
    MMA("f16");
#undef MMA
}

// Memory.

// For what is read once, and so should push nothing else out of the caches.
DEVICE Chunk load_streaming(void const* source) {
  Chunk chunk;
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
      : "=r"(chunk.word[0]), "=r"(chunk.word[1]), "=r"(chunk.word[2]), "=r"(chunk.word[3])
      : "l"(source), "l"(policy));
  return chunk;
}

// Neither load is marked read-only, or the assembler would move it past `wait_for_inputs`.
template <int BYTES>
DEVICE u32 load_early(void const* source) {
  u32 value;
  if constexpr (BYTES == 1)
    asm volatile("ld.global.L2::128B.u8 %0, [%1];" : "=r"(value) : "l"(source));
  if constexpr (BYTES == 2)
    asm volatile("ld.global.L2::128B.u16 %0, [%1];" : "=r"(value) : "l"(source));
  if constexpr (BYTES == 4)
    asm volatile("ld.global.L2::128B.u32 %0, [%1];" : "=r"(value) : "l"(source));
  return value;
}

DEVICE void prefetch(void const* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

// Copies a chunk to shared memory, or writes zeros if it is not `wanted`. It has no eviction hint,
// since ptxas 13.0 then emits illegal instructions for some addresses.
DEVICE void copy_async(u32 target, void const* source, bool wanted = true) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(wanted ? 16 : 0)
               : "memory");
}

// Stores four [8, 8] matrices of an MMA's results, transposed. Each lane gives one row's address.
DEVICE void store_transposed(u32 target, u32 const (&pairs)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(target),
      "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
      : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Counts to `expected` and starts again. The last to arrive sees what the others wrote before
// they did.
DEVICE bool arrives_last(int* counter, int expected) {
  int earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(earlier)
               : "l"(counter), "r"(expected - 1)
               : "memory");
  return earlier == expected - 1;
}

// Whoever waits for the count sees what this thread's block wrote before.
DEVICE void count_up(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

// It leaves the counter at zero.
DEVICE void wait_for_count(int* counter, int expected) {
  for (int count = 0; count != expected;)
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  *counter = 0;
}

// Hopper's barriers and clusters.

DEVICE void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives once this thread's `copy_async`s are done.
DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// The phase also waits until `copy_box` has written this many bytes, before or after.
DEVICE void mbarrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// At the same place in a block of the cluster.
DEVICE void mbarrier_arrive_in(int rank, u32 barrier) {
  asm volatile(
      "{ .reg .b32 theirs; mapa.shared::cluster.u32 theirs, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [theirs]; }" ::"r"(barrier),
      "r"(rank)
      : "memory");
}

// Writes to a block of the cluster, whose barrier counts the four bytes.
DEVICE void send_word(int rank, u32 target, u32 word, u32 barrier) {
  asm volatile(
      "{ .reg .b32 target, barrier; mapa.shared::cluster.u32 target, %1, %0;"
      "mapa.shared::cluster.u32 barrier, %3, %0;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [target], %2, [barrier]; }" ::
          "r"(rank),
      "r"(target), "r"(word), "r"(barrier)
      : "memory");
}

DEVICE void prefetch_map(TensorMap const& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Has the TMA copy the box at `corner` to the same place in all the cluster's BLOCKS (multicast).
template <int BLOCKS = 1>
DEVICE void copy_box(u32 target, TensorMap const& map, int const (&corner)[4], u32 barrier) {
#define COPY(MULTICAST, MASK)                                                                  \
  asm volatile(                                                                                \
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" MULTICAST  \
      " [%0], [%1, {%2, %3, %4, %5}], [%6]" MASK ";" ::"r"(target),                            \
      "l"(&map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), "r"(barrier), \
      "h"(u16((1 << BLOCKS) - 1))                                                              \
      : "memory")
  if constexpr (BLOCKS == 1)
    COPY("", "");
  else
    COPY(".multicast::cluster", ", %7");
#undef COPY
}

// Has the TMA store a box, or add it to what is there.
DEVICE void store_box(u32 source, TensorMap const& map, int const (&corner)[4], bool adds) {
#define STORE(INSTRUCTION)                                                               \
  asm volatile(INSTRUCTION                                                               \
               ".bulk_group [%1, {%2, %3, %4, %5}], [%0];"                               \
               "cp.async.bulk.commit_group;" ::"r"(source),                              \
               "l"(&map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]) \
               : "memory")
  if (adds)
    STORE("cp.reduce.async.bulk.tensor.4d.global.shared::cta.add");
  else
    STORE("cp.async.bulk.tensor.4d.global.shared::cta");
#undef STORE
}

// Until this thread's boxes have been read from shared memory.
DEVICE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Returns once the phase of this parity is complete. At first, parity 1 counts as complete.
DEVICE void mbarrier_wait(u32 barrier, int parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra "
      "again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// It does not wait until earlier stores are visible.
DEVICE void cluster_sync_without_memory() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of another block of the cluster.
template <class T>
DEVICE const T* in_block(T const* pointer, int rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(pointer) : "r"(rank));
  return pointer;
}

template <int COUNT>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Around Hopper's asynchronous warpgroup MMA, which wgmma.py writes out for each size.

// Between ordinary loads or stores of shared memory and a wgmma, the TMA or `send_word` after them.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving arithmetic on these registers across this point.
template <int COUNT>
DEVICE void pin(float (&values)[COUNT]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

template <int COUNT>
DEVICE void pin(u32 (&values)[COUNT]) {
#pragma unroll
  for (u32& value : values) asm volatile("" : "+r"(value)::"memory");
}

// Keeps the compiler from computing it again for each use.
template <class T>
DEVICE T* pinned(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}
