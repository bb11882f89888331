// The arithmetic that all norms share, on one thread's part of a row.
#pragma once

#include "common/row_tile.cuh"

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

// Whether a row's squares have left the range of float32, given their mean plus eps.
__device__ inline bool needs_unit(float mean_square) {
  return !(mean_square >= 0x1p-100f && mean_square < infinity());
}

// What to multiply the row by, so that they fit.
__device__ inline float unit_for(float mean_square) {
  return !needs_unit(mean_square) ? 1.0f : mean_square < 1.0f ? 0x1p80f : 0x1p-80f;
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
