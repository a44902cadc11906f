// Hands the slots of a ring in shared memory from those that fill them to the warps that read them.
#pragma once

#include "cuda/ptx.cuh"

// Items are numbered from 0, and each takes the next slot. With several BLOCKS, those of a cluster
// fill each other's slots, so a slot is free only once all of them have read theirs.
template <u32 SIZE, int BLOCKS = 1>
class Ring {
 public:
  // For all threads, before a barrier of all the blocks.
  DEVICE void init(int filling_threads, int reading_warps) {
    if (threadIdx.x >= SIZE) return;
    mbarrier_init(full(threadIdx.x), filling_threads);
    mbarrier_init(empty(threadIdx.x), reading_warps * BLOCKS);
    fence_async_proxy();
  }

  // For a whole warp. Waits until the item's slot is free, and returns it.
  DEVICE u32 claim(u32 item) const {
    mbarrier_wait(empty(item), ~(item / SIZE) & 1);
    __syncwarp();  // A lane that fell two phases behind would wait for ever.
    return item % SIZE;
  }

  DEVICE void publish(u32 item) const { mbarrier_arrive(full(item)); }
  // The item is there once the TMA has also written this many of its bytes.
  DEVICE void publish(u32 item, u32 bytes) const { mbarrier_arrive_expecting(full(item), bytes); }

  // Waits until the item is there, and returns its slot.
  DEVICE u32 read(u32 item) const {
    mbarrier_wait(full(item), item / SIZE & 1);
    return item % SIZE;
  }

  // With several BLOCKS, the arrival can overtake the warp's own loads of the slot. So ordinary
  // loads need a `fence_async_proxy` first.
  DEVICE void release(u32 item, bool exists = true) const {
    if (!exists || threadIdx.x % 32 >= BLOCKS) return;
    BLOCKS == 1 ? mbarrier_arrive(empty(item)) : mbarrier_arrive_in(threadIdx.x % 32, empty(item));
  }

  // The barrier that counts an item's bytes.
  DEVICE u32 full(u32 item) const { return shared_address(&full_[item % SIZE]); }

 private:
  DEVICE u32 empty(u32 item) const { return shared_address(&empty_[item % SIZE]); }

  u64 full_[SIZE], empty_[SIZE];
};
