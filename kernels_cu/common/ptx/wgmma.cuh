// Warpgroup-wide tensor-core products, which run behind the threads' backs. Hopper only.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-instructions
//
// The order of use is: wgmma_fence, any number of wgmma, wgmma_commit, wgmma_wait, pin_registers.
#pragma once

#include "common/matrix_descriptor.cuh"
#include "common/ptx/warpgroup.cuh"

template <int N, typename A, typename B>
struct WgmmaForm;  // If this is incomplete, ask ops/common/wgmma.py for the form.

#include "wgmma_forms.cuh"

// D[64 x N] = A[64 x K] B[K x N], plus D if `accumulate`. Warp w has rows 16w to 16w + 15, and
//   d[i]   D[16w + lane / 4 + 8 * (i / 2 % 2)][8 * (i / 4) + 2 * (lane % 4) + i % 2]
// `a` is a k_major descriptor, or four registers laid out as for mma.sync, which must stay as they
// are until the wait. `b` is a k_major descriptor, or with TRANSPOSED_B an mn_major one.
template <typename A, typename B = A, bool TRANSPOSED_B = false, typename Sum, int SUMS,
          typename OperandA>
__device__ void wgmma(Sum (&d)[SUMS], const OperandA& a, MatrixDescriptor b,
                      bool accumulate = true) {
  static_assert(!TRANSPOSED_B || sizeof(B) == 2);
  WgmmaForm<2 * SUMS, A, B>::template issue<TRANSPOSED_B>(d, a, b, accumulate);
}

// Goes between the threads' own use of registers and a wgmma that uses them.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Closes a group of products.
__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but this warp's PENDING latest groups.
template <int PENDING>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// No instruction. It keeps the compiler from moving uses of these registers across this point:
// reads to before a wgmma_wait, or writes to after a wgmma_fence.
template <typename Value, int COUNT>
__device__ void pin_registers(Value (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    if constexpr (is_same<Value, float>) {
      asm volatile("" : "+f"(values[i])::"memory");
    } else if constexpr (sizeof(Value) == 4) {
      asm volatile("" : "+r"(values[i])::"memory");
    } else {
      pin_registers(values[i]);
    }
  }
}

// Goes ahead of a loop whose first wgmma overwrites the sums. NVRTC 12.8 serializes such a loop
// unless they start with a value. Later versions are spared the instructions.
template <typename Sum, int SUMS>
__device__ void define_sums(Sum (&sums)[SUMS]) {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
#pragma unroll
  for (Sum& sum : sums) sum = 0;
  pin_registers(sums);
#endif
}
