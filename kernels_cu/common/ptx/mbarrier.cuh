// Barriers in shared memory that count arrivals and bytes copied. From sm_90 on.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#parallel-synchronization-and-communication-instructions-mbarrier
#pragma once

#include "common/ptx/cluster.cuh"

// An Mbarrier in any block of the cluster, or none.
struct RemoteBarrier {
  uint32_t address;

  __device__ explicit operator bool() const { return address != 0; }

  // That block must not have ended. This can hand back a buffer that was read, but does not
  // publish writes.
  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
  }
};

// A phase ends, and the next begins, once all arrivals and all expected bytes are in.
struct Mbarrier {
  uint64_t state;

  // By one thread. Then fence_mbarrier_init, and a barrier for all who will use it.
  __device__ void init(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // This barrier's twin in a block of the cluster.
  __device__ RemoteBarrier at(uint32_t rank) const { return {cluster_address(this, rank)}; }

  // Writes to a word's twin in a block of the cluster, and arrives at this barrier's twin there.
  __device__ void deliver_to(uint32_t rank, uint32_t& word, uint32_t value) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], 4;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%1], %2, [%0];"
        :
        : "r"(cluster_address(this, rank)), "r"(cluster_address(&word, rank)), "r"(value)
        : "memory");
  }

  // Arrives, and makes the phase also wait for TMA to deliver so many bytes.
  __device__ void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's cp_async copies so far have landed. It is one of init's arrivals.
  __device__ void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  // Makes the phase also wait for this thread's cp_async copies so far. It is not an arrival.
  __device__ void hold_for_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  // Waits until the phase of this parity has ended. The first phase has parity 0, so a wait for
  // parity 1 on a new barrier returns at once.
  __device__ void wait(uint32_t parity) {
    asm volatile(
        "{\n"
        ".reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again;\n"
        "}"
        :
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
  }
};

// Stores 4 or 16 bytes into the twin of `shared` in a block of the cluster. They count towards the
// twin of `landed`, so neither side needs a fence.
template <typename Word>
__device__ void store_async(void* shared, uint32_t rank, Word word, Mbarrier& landed) {
  const uint32_t address = cluster_address(shared, rank), barrier = cluster_address(&landed, rank);
  if constexpr (is_same<Word, uint4>) {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
        :
        : "r"(address), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w), "r"(barrier)
        : "memory");
  } else {
    static_assert(is_same<Word, float>);
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
                 :
                 : "r"(address), "f"(word), "r"(barrier)
                 : "memory");
  }
}

// Shows this thread's new barriers to TMA and to the cluster.
__device__ inline void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
