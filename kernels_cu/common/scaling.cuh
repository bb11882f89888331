// The arithmetic of quantizing, which every kernel that makes codes shares, so that all agree:
//   scale = round_scale(divide(largest magnitude, LARGEST_CODE)), code = encode(x / scale).
#pragma once

#include "common/codes.cuh"
#include "common/ptx/approximate.cuh"

// Scales are kept where they and their reciprocals are normal floats.
__device__ inline float clamp_scale(float scale) {
  return fminf(fmaxf(scale, 0x1p-126f), 0x1p126f);
}

// To a positive, finite value of the type: the nearest, or for e8m0 the next one up.
template <typename Scale>
__device__ Scale round_scale(float scale) {
  if constexpr (is_same<Scale, float8_e8m0fnu>) {
    return {uint8_t((__float_as_uint(clamp_scale(scale)) + 0x7FFFFF) >> 23)};
  } else if constexpr (is_same<Scale, float8_e4m3fn>) {
    Vector<float, 1> value;
    value[0] = fmaxf(scale, 0x1p-9f);
    return {encode<Scale>(value)[0]};
  } else if constexpr (is_same<Scale, float16>) {
    return from_float<Scale>(fminf(fmaxf(scale, 0x1p-24f), 65504.0f));
  } else {
    return from_float<Scale>(clamp_scale(scale));
  }
}

// Divides many numbers by one, as from clamp_scale. The quotients are those of `/`, at a third of
// its cost; a product with the reciprocal would now and then round to the neighbouring code.
struct Divisor {
  float value;
  float reciprocal;

  __device__ static Divisor of(float value) {
    const float estimate = rcp_approx(value);
    return {value, fmaf(estimate, fmaf(-value, estimate, 1.0f), estimate)};
  }

  __device__ float divide(float x) const {
    const float estimate = x * reciprocal;
    return isinf(estimate) ? estimate : fmaf(-fmaf(estimate, value, -x), reciprocal, estimate);
  }
};
