// CUDA's threads as fibers on the CPU. One runs until it has to wait for others.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <utility>
#include <vector>

struct Barrier {
  int arrived = 0, phase = 0;

  void arrive(int expected);
  void sync(int expected);
};

struct Mbarrier {
  int expected, arrived = 0, bytes = 0, phase = 0;

  void add(int arrivals, int pending_bytes);
};

struct Warp {
  Barrier barrier;
  unsigned posted[32][6];
};

struct ThreadBlock {
  alignas(1024) unsigned char shared[SHARED_BYTES];
  Barrier barriers[16];
  Warp warps[THREADS / 32];
  std::map<unsigned, Mbarrier> mbarriers;
};

// Asynchronous work. It happens as late as the program allows, so that a missing wait shows.
struct Groups {
  std::vector<std::function<void()>> open;
  std::deque<std::vector<std::function<void()>>> committed;

  void commit() { committed.push_back(std::exchange(open, {})); }

  void wait(size_t pending) {
    for (; committed.size() > pending; committed.pop_front())
      for (auto& work : committed.front()) work();
  }
};

struct Fiber {
  struct {
    unsigned x, y;
  } thread, block;
  ThreadBlock* own;
  Groups copies, stores, wgmmas;
  jmp_buf resume;
  bool finished = false;
};

inline Fiber* current;
inline std::vector<ThreadBlock> cluster;
inline Barrier cluster_barrier;
inline jmp_buf scheduler;
inline bool progressed;
inline struct {
  unsigned x, y;
} gridDim;
inline std::function<void()> kernel_call;

#define threadIdx current->thread
#define blockIdx current->block

inline void yield() {
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

inline void Barrier::arrive(int expected) {
  progressed = true;
  if (++arrived == expected) arrived = 0, phase++;
}

inline void Mbarrier::add(int arrivals, int pending_bytes) {
  progressed = true;
  arrived += arrivals, bytes += pending_bytes;
  if (arrived == expected && bytes == 0) arrived = 0, phase++;
}

inline void Barrier::sync(int expected) {
  int before = phase;
  arrive(expected);
  while (phase == before) yield();
}

// Shows a warp's lanes each other's values, for as long as `read` runs.
template <class Read>
void exchange(std::initializer_list<unsigned> values, Read read) {
  Warp& warp = current->own->warps[threadIdx.x / 32];
  std::copy(values.begin(), values.end(), warp.posted[threadIdx.x % 32]);
  warp.barrier.sync(32);
  read(warp.posted);
  warp.barrier.sync(32);
}

inline void run_fiber() {
  kernel_call();
  current->finished = progressed = true;
  _longjmp(scheduler, 1);
}

inline void run_cluster(unsigned x, unsigned y, unsigned blocks) {
  constexpr size_t STACK_BYTES = 32 * 1024;
  static auto stacks = std::make_unique<char[]>(blocks * THREADS * STACK_BYTES);
  cluster = std::vector<ThreadBlock>(blocks);
  for (ThreadBlock& block : cluster) memset(block.shared, 0xff, SHARED_BYTES);  // NaN
  std::vector<Fiber> fibers(blocks * THREADS);
  for (unsigned index = 0; index < fibers.size(); index++) {
    current = &fibers[index];
    current->thread = {index % THREADS, 0};
    current->block = {x + index / THREADS, y};
    current->own = &cluster[index / THREADS];
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = &stacks[index * STACK_BYTES], .ss_size = STACK_BYTES};
    makecontext(&context, run_fiber, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
  // Warps sleep at random, some for long, so that others get as far ahead as their barriers allow.
  static std::minstd_rand random;
  std::vector<unsigned> asleep(fibers.size() / 32);
  for (bool running = true; running;) {
    bool const is_stuck = !progressed;
    running = progressed = false;
    for (unsigned& rounds : asleep)
      rounds = is_stuck ? 0 : rounds ? rounds - 1 : random() % 64 ? 0 : random() % 1024;
    for (unsigned index = 0; index < fibers.size(); index++) {
      if (fibers[index].finished) continue;
      running = true;
      current = &fibers[index];
      if (asleep[index / 32]) continue;
      if (!_setjmp(scheduler)) _longjmp(current->resume, 1);
    }
    if (running && is_stuck && !progressed)
      fputs("The kernel's threads wait for each other.\n", stderr), abort();
  }
}

template <class... Arguments, size_t... INDEX>
void call(void (*kernel)(Arguments...), void** values, std::index_sequence<INDEX...>) {
  kernel(*static_cast<Arguments*>(values[INDEX])...);
}

template <class... Arguments>
void run_grid(void (*kernel)(Arguments...), unsigned width, unsigned height, unsigned blocks,
              void** values) {
  gridDim = {width, height};
  kernel_call = [=] { call(kernel, values, std::index_sequence_for<Arguments...>()); };
  for (unsigned y = 0; y < height; y++)
    for (unsigned x = 0; x < width; x += blocks) run_cluster(x, y, blocks);
}
