// Warpgroup-wide tensor-core products, which run behind the threads' backs. Hopper only.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-instructions
//
// The order of use is: wgmma_fence, any number of wgmma, wgmma_commit, wgmma_wait, pin_registers.
#pragma once

#include "common/accumulator.cuh"
#include "common/matrix_descriptor.cuh"
#include "common/ptx/warpgroup.cuh"

template <int N, typename A, typename B>
struct WgmmaForm;  // If this is incomplete, ask ops/common/wgmma.py for the form.

#include "wgmma_forms.cuh"

// D[64 x N] = A[64 x K] B[K x N], plus D if `accumulate`. Warp w has rows 16w to 16w + 15.
// `a` is a descriptor, or a Fragment, which must stay as it is until the wait.
template <typename A, typename B, bool TRANSPOSED_B, int N, typename Value, typename OperandA>
__device__ void wgmma(Accumulator<N, Value>& d, const OperandA& a, MatrixDescriptor b,
                      bool accumulate) {
  static_assert(!TRANSPOSED_B || sizeof(B) == 2);
  WgmmaForm<N, A, B>::template issue<TRANSPOSED_B>(d.entries, a, b, accumulate);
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
template <typename Registers>
__device__ void pin_registers(Registers& registers) {
  if constexpr (is_same<Registers, float>) {
    asm volatile("" : "+f"(registers)::"memory");
  } else if constexpr (sizeof(Registers) == 4) {
    asm volatile("" : "+r"(registers)::"memory");
  } else {
#pragma unroll
    for (int i = 0; i < sizeof(registers) / sizeof(registers[0]); ++i) pin_registers(registers[i]);
  }
}

// Goes ahead of a loop whose first wgmma overwrites the sums. NVRTC 12.8 serializes such a loop
// unless they start with a value. Later versions are spared the instructions.
template <typename Sums>
__device__ void define_sums(Sums& sums) {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
  sums = {};
  pin_registers(sums);
#endif
}
