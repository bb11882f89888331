// The one row reduction: over a group of lanes, a warp or a block. Its order is fixed, so equal
// inputs give equal bits, and every thread of the group gets the result.
#pragma once

#include "common/types.cuh"

struct Sum {
  template <typename Value>
  __device__ Value operator()(Value a, Value b) const {
    return a + b;
  }
};

// Passes over NaNs.
struct Max {
  template <typename Value>
  __device__ Value operator()(Value a, Value b) const {
    return max(a, b);
  }
};

// Combines the values of each aligned group of LANES lanes. The whole warp must call it.
template <int LANES = WARP_SIZE, typename Value, typename Combine>
__device__ Value reduce_lanes(Value value, Combine combine) {
  static_assert(LANES <= WARP_SIZE && (LANES & (LANES - 1)) == 0);
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(FULL_WARP, value, distance));
  }
  return value;
}

// Combines the values of the ROW_THREADS threads that share a row: a power of two up to a warp,
// or else the whole block, through `per_warp` in shared memory. Put a barrier between two
// reductions that use the same `per_warp`.
template <int ROW_THREADS, typename Value, typename Combine>
__device__ Value reduce_row(Value value, Combine combine, Value* per_warp) {
  if constexpr (ROW_THREADS <= WARP_SIZE) {
    return reduce_lanes<ROW_THREADS>(value, combine);
  } else {
    value = reduce_lanes(value, combine);
    if (threadIdx.x % WARP_SIZE == 0) per_warp[threadIdx.x / WARP_SIZE] = value;
    __syncthreads();
    value = per_warp[0];
#pragma unroll
    for (int warp = 1; warp < ROW_THREADS / WARP_SIZE; ++warp)
      value = combine(value, per_warp[warp]);
    return value;
  }
}
