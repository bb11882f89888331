// Clusters: blocks that run together and reach each other's shared memory (DSMEM). Hopper only.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#parallel-synchronization-and-communication-instructions-barrier-cluster
#pragma once

#include "common/ptx/memory.cuh"

__device__ inline uint32_t cluster_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Where the block of this rank has what this block has at `shared`, for the other wrappers' use.
__device__ inline uint32_t cluster_address(const void* shared, uint32_t rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(shared)), "r"(rank));
  return address;
}

// The same place as a plain pointer. That block must have started, and not yet ended.
template <typename Value>
__device__ Value* cluster_pointer(Value* shared, uint32_t rank) {
  Value* pointer;
  asm("mapa.u64 %0, %1, %2;" : "=l"(pointer) : "l"(shared), "r"(rank));
  return pointer;
}

// `address` comes from cluster_address. That block must have started.
__device__ inline void store_cluster(uint32_t address, float2 value) {
  asm volatile("st.shared::cluster.v2.f32 [%0], {%1, %2};"
               :
               : "r"(address), "f"(value.x), "f"(value.y)
               : "memory");
}

// Every thread of the cluster that has not ended takes part. Arriving publishes its writes.
__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }

// Cheaper, as it publishes nothing but what fence_mbarrier_init did.
__device__ inline void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

__device__ inline void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

__device__ inline void cluster_sync_relaxed() {
  cluster_arrive_relaxed();
  cluster_wait();
}
