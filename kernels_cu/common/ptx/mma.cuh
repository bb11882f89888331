// Warp-wide tensor-core products. Below, a lane's group is lane / 4 and its pair 2 * (lane % 4).
// https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-fragment-mma-16816-float
#pragma once

#include "common/ptx/memory.cuh"

// Loads two or four 8x8 matrices of 16-bit elements from shared memory. Lane 8m + r gives the
// address of row r of matrix m, and each lane gets elements [group][pair, pair + 1] of each.
template <int MATRICES>
__device__ void ldmatrix(uint32_t (&fragments)[MATRICES], const void* row) {
  if constexpr (MATRICES == 2) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(fragments[0]), "=r"(fragments[1])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    static_assert(MATRICES == 4);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// Like ldmatrix, but each lane gets elements [pair, pair + 1][group].
template <int MATRICES>
__device__ void ldmatrix_transposed(uint32_t (&fragments)[MATRICES], const void* row) {
  if constexpr (MATRICES == 2) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(fragments[0]), "=r"(fragments[1])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    static_assert(MATRICES == 4);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// C[16 x 8] += A[16 x 16] B[16 x 8]. Each register of A and B holds two elements adjacent in k:
//   a[i]            A[group + 8 * (i % 2)][pair + 8 * (i / 2)]
//   b_low, b_high   B[pair][group], B[pair + 8][group]
//   c[i]            C[group + 8 * (i / 2)][pair + i % 2]
template <typename T>
__device__ void mma_m16n8k16(float (&c)[4], const uint32_t (&a)[4], uint32_t b_low,
                             uint32_t b_high) {
  if constexpr (is_same<T, bfloat16>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
  } else {
    static_assert(is_same<T, float16>);
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
  }
}

// C[16 x 8] += A[16 x 32] B[32 x 8] in int8. Registers are as above, with four elements in each.
__device__ inline void mma_m16n8k32(int (&c)[4], const uint32_t (&a)[4], uint32_t b_low,
                                    uint32_t b_high) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

// The same in e4m3, from sm_89 on.
__device__ inline void mma_m16n8k32(float (&c)[4], const uint32_t (&a)[4], uint32_t b_low,
                                    uint32_t b_high) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}
