// Stores a head, which ROW_THREADS lanes hold, in a paged cache.
//
// Constants: T (the tokens' type), and those of the included files.
#pragma once

#include "common/reduce.cuh"
#include "common/row_tile.cuh"
#include "kv_cache/slots.cuh"

// The whole warp must call these three.
__device__ inline float largest_magnitude(const Tile<T>& tile) {
  float largest = 0.0f;
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    const auto values = to_floats(tile.vectors[v]);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) largest = fmaxf(largest, fabsf(values[i]));
  }
  return reduce_lanes<ROW_THREADS>(largest, Max{});
}

template <typename Stored, Scaling KIND, typename Head, typename Where>
__device__ void store_codes(Head head, Where columns, const Tile<T>& tile) {
  float scale = 1.0f;
  if constexpr (KIND == Scaling::per_token) {
    scale = round_scale<float>(Divisor::of(LARGEST_CODE<Stored>).divide(largest_magnitude(tile)));
    if (head.exists && threadIdx.x % ROW_THREADS == 0) store_word(head.scales, scale);
  }
  if (!head.exists) return;
  if constexpr (KIND == Scaling::fixed) scale = head.scale(0);
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    if (!columns.has(v)) break;
    store_channel_codes<Stored, KIND>(head, columns[v], to_floats(tile.vectors[v]), scale);
  }
}

template <typename Stored, Scaling KIND, typename Head, typename Where>
__device__ void store_head(Head head, Where columns, const Tile<T>& tile) {
  if constexpr (KIND != Scaling::none) {
    store_codes<Stored, KIND>(head, columns, tile);
  } else if (head.exists) {
    store_tile(head.elements, columns, tile);
  }
}
