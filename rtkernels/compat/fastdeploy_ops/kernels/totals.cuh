// Sums and maxima over items. The whole block must call these, and every thread gets the result.
#pragma once

#include "common/reduce.cuh"
#include "common/scan.cuh"
#include "tensors.cuh"

struct Shared {
  ItemScan<THREADS> scan;
};

// Calls `use(i, the sum of the amounts before it, amount(i))`, and gives the sum of all.
template <typename Amount, typename Use>
__device__ int64_t running_total(int64_t count, Amount amount, Use use) {
  return scan_items(shared_memory<Shared>().scan, count, amount, use);
}

template <typename Amount>
__device__ int64_t total(int64_t count, Amount amount) {
  return running_total(count, amount, [](int64_t, int64_t, int64_t) {});
}

// Or 0, if that is more.
template <typename Amount>
__device__ int64_t maximum(int64_t count, Amount amount) {
  int64_t most = 0;
  for (int64_t i : in_block(count)) most = greater(most, amount(i));
  most = reduce_row<THREADS>(most, Max{}, shared_memory<Shared>().scan.per_warp);
  __syncthreads();
  return most;
}
