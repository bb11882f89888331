// An mbarrier pipeline: a ring of buffers that producers fill and consumers empty.
#pragma once

#include "common/ptx/mbarrier.cuh"

// A thread's place in the ring. Producers and consumers each start from `{}`.
template <int STAGES>
struct Slot {
  uint32_t stage;
  uint32_t parity;  // of the number of laps done

  __device__ void advance() {
    if (++stage == STAGES) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// The ring's barriers. A waiter sees only a lap's parity, so it must not run a whole lap ahead.
template <int STAGES>
struct Pipeline {
  Mbarrier filled[STAGES];
  Mbarrier emptied[STAGES];

  // By one thread, with the arrivals per stage and lap. Then a barrier for the block or cluster.
  __device__ void init(uint32_t producer_arrivals, uint32_t consumer_arrivals) {
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) {
      filled[stage].init(producer_arrivals);
      emptied[stage].init(consumer_arrivals);
    }
    fence_mbarrier_init();
  }

  // Waits until the slot may be written. Gives the barrier on which to report it filled.
  __device__ Mbarrier& acquire(Slot<STAGES> slot) {
    emptied[slot.stage].wait(slot.parity ^ 1);
    return filled[slot.stage];
  }

  __device__ void wait_filled(Slot<STAGES> slot) { filled[slot.stage].wait(slot.parity); }
  __device__ void release(Slot<STAGES> slot) { emptied[slot.stage].arrive(); }

  // Tells a block of the cluster, whose producer multicasts into this one.
  __device__ void release_to(Slot<STAGES> slot, uint32_t rank) {
    emptied[slot.stage].at(rank).arrive();
  }
};
