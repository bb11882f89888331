// Powers of two, which take numbers into a narrow type's range and back without rounding.
#pragma once

#include "common/types.cuh"

// The greatest that does not exceed the magnitude of x.
__device__ inline float binade_of(float x) {
  constexpr uint32_t EXPONENT = 0x7F800000;
  return __uint_as_float(__float_as_uint(x) & EXPONENT);
}

// For one from 2^-126 to 2^126.
__device__ inline float reciprocal_of_binade(float power) {
  return __uint_as_float(2 * __float_as_uint(1.0f) - __float_as_uint(power));
}
