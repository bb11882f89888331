// Warp-wide tensor-core products of FP8 and FP4 codes. Registers are laid out as in mma.cuh, with
// four or eight codes in each.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-block-scaling
#pragma once

#include "common/types.cuh"

#define MMA_REGISTERS " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}"
#define MMA_OPERANDS                  \
  "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), \
      "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high)
#define FOR_FP8_TYPES(ISSUE)                            \
  constexpr bool A_IS_E4M3 = is_same<A, float8_e4m3fn>; \
  if constexpr (is_same<B, float8_e4m3fn>) {            \
    if constexpr (A_IS_E4M3)                            \
      ISSUE(".e4m3.e4m3");                              \
    else                                                \
      ISSUE(".e5m2.e4m3");                              \
  } else {                                              \
    if constexpr (A_IS_E4M3)                            \
      ISSUE(".e4m3.e5m2");                              \
    else                                                \
      ISSUE(".e5m2.e5m2");                              \
  }

// C[16 x 8] += A[16 x 32] B[32 x 8], from sm_89 on. There, C keeps only 13 bits of fraction.
template <typename A, typename B>
__device__ void mma_fp8(float (&c)[4], const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high) {
#define MMA_FP8(TYPES)                                                                \
  asm volatile("mma.sync.aligned.m16n8k32.row.col.f32" TYPES ".f32" MMA_REGISTERS ";" \
               : MMA_OPERANDS)
  FOR_FP8_TYPES(MMA_FP8)
}

// Likewise on sm_120, with a scale for each block of codes along k: MXFP8, or with a k of 64 MXFP4,
// or with e4m3 scales NVFP4. Those scales have no sign.
//
// The scales are a word's bytes from `first_byte` on. Of a group's lanes, the first brings those of
// A's row `group` and of B's column `group`, and the second those of A's row `group` + 8.
template <typename A, typename B, typename Scale>
__device__ void mma_block_scaled(float (&c)[4], const uint32_t (&a)[4], uint32_t b_low,
                                 uint32_t b_high, uint32_t a_scales, uint32_t b_scales,
                                 uint16_t first_byte) {
#define MMA_SCALED(FORM)                                                                   \
  asm volatile("mma.sync.aligned" FORM MMA_REGISTERS ", {%10}, {%12, 0}, {%11}, {%12, 0};" \
               : MMA_OPERANDS, "r"(a_scales), "r"(b_scales), "h"(first_byte))
#define MMA_MXFP8(TYPES) \
  MMA_SCALED(".kind::mxf8f6f4.block_scale.scale_vec::1X.m16n8k32.row.col.f32" TYPES ".f32.ue8m0")
#define MMA_FP4(COUNT, SCALE)                                \
  MMA_SCALED(".kind::mxf4nvf4.block_scale.scale_vec::" COUNT \
             ".m16n8k64.row.col.f32.e2m1.e2m1.f32" SCALE)
  if constexpr (is_same<Scale, float8_e4m3fn>) {
    MMA_FP4("4X", ".ue4m3");
  } else if constexpr (is_same<A, float4_e2m1>) {
    MMA_FP4("2X", ".ue8m0");
  } else {
    FOR_FP8_TYPES(MMA_MXFP8)
  }
}
