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
  if constexpr (is_same<Value, int> && BLOCK_THREADS > 8 * WARP_SIZE) {
    const uint32_t lane = threadIdx.x % WARP_SIZE;
    value += __reduce_add_sync(FULL_WARP, lane < threadIdx.x / WARP_SIZE ? per_warp[lane] : 0);
  } else {
#pragma unroll
    for (int warp = 0; warp < BLOCK_THREADS / WARP_SIZE - 1; ++warp) {
      if (warp < threadIdx.x / WARP_SIZE) value += per_warp[warp];
    }
  }
  return value;
}

template <int BLOCK_THREADS>
struct ItemScan {
  int64_t per_warp[BLOCK_THREADS / WARP_SIZE];
  int64_t total;
};

// Calls `use(i, the sum of the amounts before it, amount(i))` for each of `count` items, and gives
// the sum of all. The whole block must call it. It ends with a barrier, unless there is no item.
template <int BLOCK_THREADS, typename Amount, typename Use>
__device__ int64_t scan_items(ItemScan<BLOCK_THREADS>& shared, int64_t count, Amount amount,
                              Use use) {
  int64_t total = 0;
  for (int64_t first = 0; first < count; first += BLOCK_THREADS) {
    const int64_t item = first + threadIdx.x;
    const int64_t own = item < count ? amount(item) : 0;
    const int64_t end = total + scan_block<BLOCK_THREADS>(own, shared.per_warp);
    if (item < count) use(item, end - own, own);
    if (threadIdx.x == BLOCK_THREADS - 1) shared.total = end;
    __syncthreads();
    total = shared.total;
  }
  return total;
}
