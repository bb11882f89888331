// Words that another GPU or the host reads or writes while a kernel runs, and a clock to wait by.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#release-acquire-patterns
#pragma once

#include "common/types.cuh"

// Whoever sees the word also sees what this block wrote before its last barrier.
__device__ inline void store_release(uint64_t* address, uint64_t word) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(word) : "memory");
}

__device__ inline uint64_t load_acquire(const uint64_t* address) {
  uint64_t word;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(address) : "memory");
  return word;
}

__device__ inline uint64_t clock_ns() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// For a loop that has been waiting for long.
__device__ inline void pause_briefly() { asm volatile("nanosleep.u32 1000;"); }
