// The arithmetic that all norms share, on one thread's part of a row.
#pragma once

#include "common/row_tile.cuh"
#include "norm/unit.cuh"

template <typename Term>
__device__ float sum_over(const Tile<float>& tile, Term term) {
  float sum = 0.0f;
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) sum += term(tile.vectors[v][i]);
  }
  return sum;
}

__device__ inline float sum_of_squares(const Tile<float>& tile) {
  return sum_over(tile, [](float x) { return x * x; });
}

__device__ inline Tile<float> in_unit(const Tile<float>& x, float unit) {
  return combine_tiles(x, x, [=](float value, float) { return value * unit; });
}

template <typename Factor>
__device__ Tile<float> scaled(const Tile<float>& x, float inverse_rms, const Tile<Factor>& weight,
                              float weight_offset) {
  return combine_tiles(x, weight, [=](float value, float factor) {
    return value * inverse_rms * (factor + weight_offset);
  });
}
