// What an RMS norm within a product multiplies a row of x by.
#pragma once

#include "common/vector.cuh"
#include "linear/problem.cuh"
#include "norm/unit.cuh"

constexpr int NORM_VECTOR = 8;  // x and the norm's weight are aligned to 16 bytes

// Out of line, or its loop would take registers from the product's.
__device__ __attribute__((noinline)) float mean_square_in(float unit, const T* row, int depth) {
  float squares = 0.0f;
#pragma unroll 1
  for (int k = 0; k < depth; k += NORM_VECTOR) {
    squares += sum_of_squares(load<NORM_VECTOR>(row + k), unit);
  }
  return __fdividef(squares, depth);
}

__device__ inline auto normalized(const Vector<T, NORM_VECTOR>& x, float factor,
                                  const Vector<T, NORM_VECTOR>& weight) {
  auto values = to_floats(x);
  const auto weights = to_floats(weight);
#pragma unroll
  for (int i = 0; i < NORM_VECTOR; ++i) values[i] = values[i] * factor * weights[i];
  return from_floats<T>(values);
}

// `squares` is the sum of the row's. Where float32 could not hold it, each thread measures again.
template <typename Stored>
__device__ float norm_factor(const Problem& problem, const Stored* row, float squares) {
  const float mean = __fdividef(squares, problem.depth) + problem.norm_eps;
  if (is_same<T, float16> || !needs_unit(mean) || mean != mean) return rsqrtf(mean);
  const float unit = unit_for(mean), eps = problem.norm_eps * unit * unit;
  return unit * rsqrtf(mean_square_in(unit, reinterpret_cast<const T*>(row), problem.depth) + eps);
}
