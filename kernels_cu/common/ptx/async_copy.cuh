// Copies from global to shared memory that run behind the thread's back.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#data-movement-and-conversion-instructions-cp-async
#pragma once

#include "common/ptx/memory.cuh"

// Copies 4, 8 or 16 aligned bytes. Out of bounds, it reads nothing and writes zeros.
template <int BYTES = 16>
__device__ void cp_async(void* shared, const void* global, bool in_bounds = true) {
  const uint32_t destination = shared_address(shared), source_bytes = in_bounds ? BYTES : 0;
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :
                 : "r"(destination), "l"(global), "r"(source_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :
                 : "r"(destination), "l"(global), "n"(BYTES), "r"(source_bytes)
                 : "memory");
  }
}

// Like cp_async, for 16 bytes that will not be read again: L2 evicts them first.
__device__ inline void cp_async_streaming(void* shared, const void* global, bool in_bounds) {
  // The mask changes no address. Without it, ptxas may fold a uniform register into this one, and
  // beside a cache hint it encodes that as an illegal instruction: `[R+UR0], desc[UR1]`.
  const uint32_t destination = shared_address(shared) & ~15u;
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
               :
               : "r"(destination), "l"(global), "r"(in_bounds ? 16 : 0), "l"(policy)
               : "memory");
}

// Closes a group of this thread's copies.
__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's PENDING latest groups. Other threads need a barrier after it.
template <int PENDING>
__device__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
