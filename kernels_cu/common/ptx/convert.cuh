// Conversions between float and the narrow types. Narrowing rounds to nearest, ties to even.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#data-movement-and-conversion-instructions-cvt
#pragma once

#include "common/types.cuh"

__device__ inline float to_float(float x) { return x; }

__device__ inline float to_float(bfloat16 x) { return __uint_as_float(uint32_t(x.bits) << 16); }

__device__ inline float to_float(float16 x) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}

template <typename T>
__device__ T from_float(float x) {
  T result;
  if constexpr (is_same<T, float>) {
    result = x;
  } else if constexpr (is_same<T, bfloat16>) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  } else {
    static_assert(is_same<T, float16>);
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  }
  return result;
}

// Two 16-bit floats in one register; the low one comes first in memory.
template <typename T>
__device__ uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if constexpr (is_same<T, bfloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    static_assert(is_same<T, float16>);
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <typename T>
__device__ float2 unpack_pair(uint32_t pair) {
  if constexpr (is_same<T, bfloat16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  } else {
    return {to_float(T{uint16_t(pair)}), to_float(T{uint16_t(pair >> 16)})};
  }
}
