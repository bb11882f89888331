// A row whose squares leave the range of float32 is measured in another unit.
#pragma once

#include "common/vector.cuh"

template <typename Element, int N>
__device__ float sum_of_squares(const Vector<Element, N>& x, float unit = 1.0f) {
  const auto values = to_floats(x);
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < N; ++i) sum = fmaf(values[i] * unit, values[i] * unit, sum);
  return sum;
}

// Whether a row's squares have left the range of float32, given their mean plus eps.
__device__ inline bool needs_unit(float mean_square) {
  return !(mean_square >= 0x1p-100f && mean_square < infinity());
}

// What to multiply the row by, so that they fit.
__device__ inline float unit_for(float mean_square) {
  return !needs_unit(mean_square) ? 1.0f : mean_square < 1.0f ? 0x1p80f : 0x1p-80f;
}
