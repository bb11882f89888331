// Arithmetic on pairs of 16-bit floats, and the FP8 conversions of sm_89 and later.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#half-precision-floating-point-instructions-fma
#pragma once

#include "common/ptx/convert.cuh"

// a * b + c in each half, rounded once. Subnormal operands count.
template <typename T>
__device__ uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  if constexpr (is_same<T, bfloat16>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    static_assert(is_same<T, float16>);
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

// (word & mask) ^ flips. Given two constants, the compiler would spend two instructions.
__device__ inline uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(mask), "r"(flips));
  return word;
}

// One byte of a word and the next, each sign-extended to 16 bits.
__device__ inline uint32_t widen_bytes(uint32_t word, int byte) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(0x9180 + 0x1111 * byte));
  return word;
}

// Kernels are compiled to flush subnormal floats, which the least e8m0 scale is.
__device__ inline float multiply_with_subnormals(float a, float b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

#ifndef WITHOUT_FP8_INSTRUCTIONS  // lets a test run sm_80's conversions on a later GPU
constexpr bool HAS_FP8_INSTRUCTIONS = __CUDA_ARCH__ >= 890;
#else
constexpr bool HAS_FP8_INSTRUCTIONS = false;
#endif

// Rounds to nearest even, and saturates. Needs HAS_FP8_INSTRUCTIONS.
template <typename Code>
__device__ uint16_t cvt_fp8_pair(float low, float high) {
  uint16_t codes;
  if constexpr (is_same<Code, float8_e4m3fn>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  }
  return codes;
}

// Rounds four floats to the nearest of 0 to 255, the first in the lowest byte. It takes two
// instructions on Hopper, whose kernels alone use it.
__device__ inline uint32_t cvt_uint8_quad(float a, float b, float c, float d) {
  uint32_t bytes;
  asm("{\n"
      ".reg .b32 a, b, c, d, high;\n"
      "cvt.rni.s32.f32 a, %1;\n"
      "cvt.rni.s32.f32 b, %2;\n"
      "cvt.rni.s32.f32 c, %3;\n"
      "cvt.rni.s32.f32 d, %4;\n"
      "cvt.pack.sat.u8.s32.b32 high, d, c, 0;\n"
      "cvt.pack.sat.u8.s32.b32 %0, b, a, high;\n"
      "}"
      : "=r"(bytes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return bytes;
}

// Converts the codes in one half of a word. Needs HAS_FP8_INSTRUCTIONS.
__device__ inline uint32_t cvt_float16_pair_from_e4m3(uint32_t word, int half) {
  uint16_t low, high;
  uint32_t pair;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));  // a shift would not fold away
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(half ? high : low));
  return pair;
}
