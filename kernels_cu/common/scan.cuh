// Running sums over a warp or a block, in the order of the threads.
#pragma once

#include "common/types.cuh"

// The sum over this lane and those before it. The whole warp must call it.
template <typename Value>
__device__ Value scan_lanes(Value value) {
#pragma unroll
  for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
    const Value earlier = __shfl_up_sync(FULL_WARP, value, distance);
    if (threadIdx.x % WARP_SIZE >= distance) value += earlier;
  }
  return value;
}

// The sum over this thread and those before it, through `per_warp` in shared memory. Put a
// barrier between two scans that use the same `per_warp`.
template <int BLOCK_THREADS, typename Value>
__device__ Value scan_block(Value value, Value* per_warp) {
  value = scan_lanes(value);
  if (threadIdx.x % WARP_SIZE == WARP_SIZE - 1) per_warp[threadIdx.x / WARP_SIZE] = value;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < BLOCK_THREADS / WARP_SIZE - 1; ++warp) {
    if (warp < threadIdx.x / WARP_SIZE) value += per_warp[warp];
  }
  return value;
}
