// Draws an index in proportion to its weight, by inverting the running sum. One warp does it.
#pragma once

#include "common/scan.cuh"

struct Pick {
  int index;
  float fraction;  // how far into its weight the point fell
};

// The last index with a positive weight that starts at or before `fraction` of the total, so
// rounding cannot carry it past the end. 0 if no weight is positive.
template <typename Weight>
__device__ Pick pick(int count, float fraction, Weight weight_of) {
  const int lane_count = ceil_div(count, WARP_SIZE);
  const int first = threadIdx.x % WARP_SIZE * lane_count, end = min(first + lane_count, count);
  float own = 0.0f;
#pragma unroll 8
  for (int i = first; i < end; ++i) own += weight_of(i);
  const float through_own = scan_lanes(own);
  const float point = __saturatef(fraction) * __shfl_sync(FULL_WARP, through_own, WARP_SIZE - 1);

  Pick last = {0, 0.0f};
  float start = through_own - own;
#pragma unroll 8
  for (int i = first; i < end; ++i) {
    const float weight = weight_of(i);
    if (weight > 0.0f && start <= point) last = {i, (point - start) / weight};
    start += weight;
  }
  const int index = __reduce_max_sync(FULL_WARP, last.index);
  return {index, __shfl_sync(FULL_WARP, last.fraction, index / lane_count)};
}
