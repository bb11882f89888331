// Warp specialization: a role of its own for each warpgroup (four aligned warps). Hopper only.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#miscellaneous-instructions-setmaxnreg
#pragma once

#include "common/ptx/memory.cuh"
#include "common/ptx/sync.cuh"

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#error "This kernel needs the target sm_90a. Launch it only on a device with Feature.wgmma."
#endif

constexpr int WARPGROUP_SIZE = 4 * WARP_SIZE;

// The shuffle tells the compiler that a warp agrees on these, so they can be in uniform registers.
__device__ inline int warp_index() { return __shfl_sync(FULL_WARP, threadIdx.x / WARP_SIZE, 0); }

__device__ inline int warpgroup_index() {
  return __shfl_sync(FULL_WARP, threadIdx.x / WARPGROUP_SIZE, 0);
}

// True in one lane, always the same. The whole warp must call it.
__device__ inline bool elect_one() {
  uint32_t is_elected;
  asm volatile(
      "{\n"
      ".reg .pred elected;\n"
      "elect.sync _|elected, 0xFFFFFFFF;\n"
      "selp.u32 %0, 1, 0, elected;\n"
      "}"
      : "=r"(is_elected));
  return is_elected;
}

// A whole warpgroup gives up or takes registers, to a multiple of 8 per thread. The block's total
// cannot grow. Needs __launch_bounds__(THREADS, 1), and each role in a branch of its own.
template <int REGISTERS>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// A barrier_sync that warps may reach from different places in the code.
__device__ inline void barrier_sync_apart(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// The reverse of ldmatrix: lane 8m + r gives the address of row r of matrix m, and each lane gives
// elements [lane / 4][2 * (lane % 4), + 1] of each matrix, or of its transpose.
template <bool TRANSPOSED = false>
__device__ void stmatrix(void* row, const uint32_t (&fragments)[4]) {
  if constexpr (TRANSPOSED) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(shared_address(row)), "r"(fragments[0]), "r"(fragments[1]),
                   "r"(fragments[2]), "r"(fragments[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(shared_address(row)), "r"(fragments[0]), "r"(fragments[1]),
                   "r"(fragments[2]), "r"(fragments[3])
                 : "memory");
  }
}
