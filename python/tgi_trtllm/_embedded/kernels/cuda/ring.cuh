// Hands the slots of a ring in shared memory from the threads that fill them to the warps that
// read them.
#pragma once

#include "cuda/ptx.cuh"

// Items are numbered from 0, and each takes the next slot.
template <u32 SIZE>
class Ring {
 public:
  // For all threads, before a barrier.
  DEVICE void init(int filling_threads, int reading_warps) {
    if (threadIdx.x >= SIZE) return;
    mbarrier_init(full(threadIdx.x), filling_threads);
    mbarrier_init(empty(threadIdx.x), reading_warps);
  }

  // Waits until the item's slot is free, and returns it.
  DEVICE u32 claim(u32 item) const {
    mbarrier_wait(empty(item), ~(item / SIZE) & 1);
    return item % SIZE;
  }

  DEVICE void publish(u32 item) const { mbarrier_arrive(full(item)); }
  DEVICE void publish_after_copies(u32 item) const { mbarrier_arrive_after_copies(full(item)); }

  // Waits until the item is there, and returns its slot.
  DEVICE u32 read(u32 item) const {
    mbarrier_wait(full(item), item / SIZE & 1);
    return item % SIZE;
  }

  DEVICE void release(u32 item) const {
    if (threadIdx.x % 32 == 0) mbarrier_arrive(empty(item));
  }

 private:
  DEVICE u32 full(u32 item) const { return shared_address(&full_[item % SIZE]); }
  DEVICE u32 empty(u32 item) const { return shared_address(&empty_[item % SIZE]); }

  u64 full_[SIZE], empty_[SIZE];
};
