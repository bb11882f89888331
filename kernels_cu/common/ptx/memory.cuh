// Loads, stores and shared memory. On the simulator these check bounds and alignment.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#data-movement-and-conversion-instructions-ld
#pragma once

#include "common/types.cuh"

// The block's shared memory, for a kernel that defines `struct Shared`.
template <typename Layout>
__device__ Layout& shared_memory() {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

// The 32-bit form of a pointer into shared memory, for the other wrappers' use.
__device__ inline uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

template <typename Word>
__device__ Word load_word(const void* address) {
  return *static_cast<const Word*>(address);
}

template <typename Word>
__device__ void store_word(void* address, Word word) {
  if constexpr (is_same<Word, uint4>) {
    // The compiler is apt to split a plain store of 16 bytes in four. The test folds away.
    if (__isGlobal(address)) {
      asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                   :
                   : "l"(address), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w)
                   : "memory");
      return;
    }
  }
  *static_cast<Word*>(address) = word;
}

// 16 bytes of global memory that this SM will not read again, so they do not go into its L1.
__device__ inline uint4 load_streaming(const void* address) {
  uint4 word;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
               : "l"(address)
               : "memory");
  return word;
}

// Only a hint, and so safe even before wait_for_prior_kernel.
__device__ inline void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Likewise for a stretch of whole, aligned 16-byte chunks. Does nothing before sm_90.
__device__ inline void prefetch_l2(const void* address, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// Hides where a number came from. The compiler then keeps it in a register, rather than working it
// out again on every trip of a loop.
__device__ inline uint32_t computed_once(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Likewise for a pointer into global memory.
template <typename Element>
__device__ Element* computed_once(Element* pointer) {
  const void* address = pointer;
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return static_cast<Element*>(const_cast<void*>(address));
}
