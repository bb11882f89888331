// The Tensor Memory Accelerator (TMA). One thread starts a copy of a whole box. From sm_90 on.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#data-movement-and-conversion-instructions-cp-async-bulk-tensor
//
// `at` is the index of a box's first element, in the array's own order of axes: {row, column}.
// A box in shared memory is aligned to 128 bytes, or with a swizzle to eight rows.
#pragma once

#include "common/ptx/mbarrier.cuh"

// A field of a __grid_constant__ Params, filled from an rtkernels.runtime.TensorMap.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// How readily L2 drops what a load brings in. The values are those that createpolicy makes.
enum class Evict : uint64_t {
  normal = 0x1000000000000000,
  first = 0x12F0000000000000,
};

// Only a hint, and so safe even before wait_for_prior_kernel.
__device__ inline void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Brings a box as far as L2. Only a hint too.
template <int AXES>
__device__ void tma_prefetch(const TensorMap& map, const int (&at)[AXES]) {
  if constexpr (AXES == 3) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
                 "r"(at[2]), "r"(at[1]), "r"(at[0]));
  } else {
    static_assert(AXES == 5);
    asm volatile(
        "cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
        "r"(at[4]), "r"(at[3]), "r"(at[2]), "r"(at[1]), "r"(at[0]));
  }
}

#if __CUDA_ARCH__ >= 1200  // which loads only into the block's own shared memory
#define TMA_TO_SHARED ".shared::cta.global.mbarrier::complete_tx::bytes"
#else
#define TMA_TO_SHARED ".shared::cluster.global.mbarrier::complete_tx::bytes"
#endif
#define TMA_LOAD TMA_TO_SHARED ".L2::cache_hint"
#define TMA_MULTICAST TMA_TO_SHARED ".multicast::cluster.L2::cache_hint"

// The whole box's bytes count towards `landed`, even the zeros from outside the array.
template <int AXES>
__device__ void tma_load(void* shared, const TensorMap& map, const int (&at)[AXES],
                         Mbarrier& landed, Evict evict = Evict::normal) {
  const uint32_t to = shared_address(shared), barrier = shared_address(&landed);
  const uint64_t hint = uint64_t(evict);
  if constexpr (AXES == 2) {
    asm volatile("cp.async.bulk.tensor.2d" TMA_LOAD " [%0], [%1, {%4, %5}], [%2], %3;" ::"r"(to),
                 "l"(&map), "r"(barrier), "l"(hint), "r"(at[1]), "r"(at[0])
                 : "memory");
  } else if constexpr (AXES == 3) {
    asm volatile("cp.async.bulk.tensor.3d" TMA_LOAD
                 " [%0], [%1, {%4, %5, %6}], [%2], %3;" ::"r"(to),
                 "l"(&map), "r"(barrier), "l"(hint), "r"(at[2]), "r"(at[1]), "r"(at[0])
                 : "memory");
  } else if constexpr (AXES == 4) {
    asm volatile("cp.async.bulk.tensor.4d" TMA_LOAD
                 " [%0], [%1, {%4, %5, %6, %7}], [%2], %3;" ::"r"(to),
                 "l"(&map), "r"(barrier), "l"(hint), "r"(at[3]), "r"(at[2]), "r"(at[1]), "r"(at[0])
                 : "memory");
  } else {
    static_assert(AXES == 5);
    asm volatile("cp.async.bulk.tensor.5d" TMA_LOAD
                 " [%0], [%1, {%4, %5, %6, %7, %8}], [%2], %3;" ::"r"(to),
                 "l"(&map), "r"(barrier), "l"(hint), "r"(at[4]), "r"(at[3]), "r"(at[2]), "r"(at[1]),
                 "r"(at[0])
                 : "memory");
  }
}

// Likewise for a stretch of whole, aligned 16-byte chunks, which needs no map.
__device__ inline void tma_load(void* shared, const void* global, uint32_t bytes,
                                Mbarrier& landed) {
  asm volatile("cp.async.bulk" TMA_TO_SHARED " [%0], [%1], %2, [%3];" ::"r"(shared_address(shared)),
               "l"(global), "r"(bytes), "r"(shared_address(&landed))
               : "memory");
}

// Likewise for bytes that will not be read again: L2 evicts them first.
__device__ inline void tma_load_streaming(void* shared, const void* global, uint32_t bytes,
                                          Mbarrier& landed) {
  asm volatile("cp.async.bulk" TMA_LOAD " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
               "l"(global), "r"(bytes), "r"(shared_address(&landed)), "l"(uint64_t(Evict::first))
               : "memory");
}

// Loads to the same place, and counts towards the same barrier, in each block whose bit is set.
template <int AXES>
__device__ void tma_multicast(void* shared, const TensorMap& map, const int (&at)[AXES],
                              Mbarrier& landed, uint16_t ranks, Evict evict = Evict::normal) {
  const uint32_t to = shared_address(shared), barrier = shared_address(&landed);
  const uint64_t hint = uint64_t(evict);
  if constexpr (AXES == 3) {
    asm volatile("cp.async.bulk.tensor.3d" TMA_MULTICAST " [%0], [%1, {%5, %6, %7}], [%2], %3, %4;"
                 :
                 : "r"(to), "l"(&map), "r"(barrier), "h"(ranks), "l"(hint), "r"(at[2]), "r"(at[1]),
                   "r"(at[0])
                 : "memory");
  } else {
    static_assert(AXES == 5);
    asm volatile("cp.async.bulk.tensor.5d" TMA_MULTICAST
                 " [%0], [%1, {%5, %6, %7, %8, %9}], [%2], %3, %4;"
                 :
                 : "r"(to), "l"(&map), "r"(barrier), "h"(ranks), "l"(hint), "r"(at[4]), "r"(at[3]),
                   "r"(at[2]), "r"(at[1]), "r"(at[0])
                 : "memory");
  }
}

// Joins this thread's open group of stores. The box's writers call fence_async_shared first.
template <int AXES>
__device__ void tma_store(const TensorMap& map, const int (&at)[AXES], const void* shared) {
  const uint32_t from = shared_address(shared);
  if constexpr (AXES == 2) {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];" ::"l"(&map),
        "r"(from), "r"(at[1]), "r"(at[0])
        : "memory");
  } else if constexpr (AXES == 3) {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];" ::"l"(
            &map),
        "r"(from), "r"(at[2]), "r"(at[1]), "r"(at[0])
        : "memory");
  } else if constexpr (AXES == 4) {
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(
            &map),
        "r"(from), "r"(at[3]), "r"(at[2]), "r"(at[1]), "r"(at[0])
        : "memory");
  } else {
    static_assert(AXES == 5);
    asm volatile(
        "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];" ::
            "l"(&map),
        "r"(from), "r"(at[4]), "r"(at[3]), "r"(at[2]), "r"(at[1]), "r"(at[0])
        : "memory");
  }
}

// Like tma_store, but adds the box to what the array holds. Its elements are float16 or bfloat16.
__device__ inline void tma_add(const TensorMap& map, const int (&at)[3], const void* shared) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group"
      " [%0, {%2, %3, %4}], [%1];"
      :
      : "l"(&map), "r"(shared_address(shared)), "r"(at[2]), "r"(at[1]), "r"(at[0])
      : "memory");
}

// Closes a group of this thread's stores.
__device__ inline void tma_store_commit() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until all but the PENDING latest groups have read their shared memory. A block may reuse
// that memory, or end, only after this.
template <int PENDING>
__device__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Orders this thread's ordinary accesses to shared memory, cp_async and stmatrix among them, before
// those of TMA and of wgmma. It goes ahead of the barrier that hands the memory over.
__device__ inline void fence_async_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
