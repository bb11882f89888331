// Adds to global memory without waiting for what it holds. Before sm_90 it does wait.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#parallel-synchronization-and-communication-instructions-red
#pragma once

#include "common/ptx/memory.cuh"
#include "common/ptx/narrow.cuh"

// For four aligned 16-bit floats that no other thread touches.
template <typename T>
__device__ void add_two_pairs_to(T* address, uint2 pairs) {
#if __CUDA_ARCH__ >= 900
  if constexpr (is_same<T, bfloat16>) {
    asm volatile("red.global.add.noftz.v2.bf16x2 [%0], {%1, %2};" ::"l"(address), "r"(pairs.x),
                 "r"(pairs.y)
                 : "memory");
  } else {
    static_assert(is_same<T, float16>);
    asm volatile("red.global.add.noftz.v2.f16x2 [%0], {%1, %2};" ::"l"(address), "r"(pairs.x),
                 "r"(pairs.y)
                 : "memory");
  }
#else
  const uint2 held = load_word<uint2>(address);
  const uint32_t ones = pack_pair<T>(1.0f, 1.0f);
  store_word(address,
             uint2{fma_pair<T>(held.x, ones, pairs.x), fma_pair<T>(held.y, ones, pairs.y)});
#endif
}
