// A load that has L2 fetch more than it asks for.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#data-movement-and-conversion-instructions-ld
#pragma once

#include "common/ptx/memory.cuh"

// 16 bytes of global memory. A miss brings all of the aligned 256 bytes that hold them into L2.
__device__ inline uint4 load_reading_ahead(const void* address) {
  uint4 word;
  asm volatile("ld.global.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
               : "l"(address)
               : "memory");
  return word;
}
