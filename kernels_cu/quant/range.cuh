// The range of the values in a block, as far as a tile holds them.
//
// Constants: HAS_ZEROS; BLOCK_LANES (how many adjacent lanes' vectors lie in one block).
#pragma once

#include "common/reduce.cuh"
#include "quant/blocks.cuh"

// How far values reach to either side of zero; NaNs do not count. Without zero points the sides
// need not be told apart, and `above` holds the largest magnitude.
struct Range {
  float above;
  float below;

  __device__ void include(float x) {
    above = fmaxf(above, HAS_ZEROS ? x : fabsf(x));
    if (HAS_ZEROS) below = fmaxf(below, -x);
  }
};

struct SpanRanges {
  Range of[THREAD_VECTORS][SPANS];
};

// Of each of this thread's spans, together with its neighbours in other lanes.
template <typename Element>
__device__ SpanRanges span_ranges(const Tile<Element>& tile) {
  SpanRanges ranges = {};
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    const auto values = to_floats(tile.vectors[v]);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) ranges.of[v][i / SPAN].include(values[i]);
    Range& shared = ranges.of[v][0];  // lanes share a block only where a vector is one span
    shared.above = reduce_lanes<BLOCK_LANES>(shared.above, Max{});
    if (HAS_ZEROS) shared.below = reduce_lanes<BLOCK_LANES>(shared.below, Max{});
  }
  return ranges;
}

// Of a whole tile. A kernel may call it once.
template <typename Element>
__device__ Range tile_range(const Tile<Element>& tile) {
  __shared__ float per_warp[2][THREADS / WARP_SIZE];
  Range range = {};
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    const auto values = to_floats(tile.vectors[v]);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) range.include(values[i]);
  }
  range.above = reduce_row<ROW_THREADS>(range.above, Max{}, per_warp[0]);
  if (HAS_ZEROS) range.below = reduce_row<ROW_THREADS>(range.below, Max{}, per_warp[1]);
  return range;
}
