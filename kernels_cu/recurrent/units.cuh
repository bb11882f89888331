// float16 has no range for small time steps or betas, nor for the state that they leave. So with
// it, a chunk's mixing matrices and the state each count in a unit. With bfloat16, all units are 1.
//
// A token's strength is the factor with which its value and key reach the state. Their sum, under
// the state's decay, estimates the state's size, so the main loop never has to measure it.
#pragma once

#include "common/binade.cuh"
#include "common/reduce.cuh"
#include "recurrent/fragments.cuh"

constexpr bool HAS_UNITS = is_same<T, float16>;

// A power of two.
struct Unit {
  float size = 1.0f;

  // It brings a small magnitude up to between 16 and 32, and leaves a larger one as it is.
  __device__ static Unit around(float magnitude) {
    return {HAS_UNITS ? binade_of(fminf(fmaxf(magnitude / 16, 0x1p-80f), 1.0f)) : 1.0f};
  }
};

// For a float or a Square.
template <typename Value>
__device__ Value operator*(const Value& x, Unit unit) {
  return HAS_UNITS ? x * unit.size : x;
}

__device__ inline float operator/(float x, Unit unit) {
  return HAS_UNITS ? x * reciprocal_of_binade(unit.size) : x;
}

__device__ inline Unit operator/(Unit a, Unit b) { return {a.size / b}; }

// What takes a chunk's products from the units of their operands to those of their results.
struct Conversions {
  Unit erase, query, decay, written, outputs;
};

// Of the entries of the whole warp.
template <int COLUMNS, typename... Others>
__device__ float largest_magnitude(const Accumulator<COLUMNS>& first, const Others&... others) {
  float largest = 0.0f;
#pragma unroll
  for (int e = 0; e < first.ENTRIES; ++e) {
    largest = fmaxf(largest, fabsf(first[e]));
    ((largest = fmaxf(largest, fabsf(others[e]))), ...);
  }
  return reduce_lanes(largest, Max{});
}
