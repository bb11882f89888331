// Where each segment of booleans starts once packed: the running sum of ceil(length / 8).
// One block walks through the segments. Latency bounds the speed.
//
// Constants: Index (type of the result).

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"
#include "common/scan.cuh"

struct Params {
  Integers starts;
  Index* byte_starts;
  int num_segments;
};

struct Shared {
  int64_t warp_sums[THREADS / WARP_SIZE];
  int64_t total;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    count_packed_bytes(const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  release_next_kernel();
  wait_for_prior_kernel();

  int64_t total = 0;
  for (int64_t first = 0; first <= p.num_segments; first += THREADS) {
    const int64_t segment = first + threadIdx.x;
    const int64_t length = segment < p.num_segments ? p.starts[segment + 1] - p.starts[segment] : 0;
    const int64_t bytes = ceil_div(max(length, int64_t(0)), 8);
    const int64_t end = total + scan_block<THREADS>(bytes, shared.warp_sums);
    if (segment <= p.num_segments) store_word(p.byte_starts + segment, Index(end - bytes));
    if (threadIdx.x == THREADS - 1) shared.total = end;
    __syncthreads();
    total = shared.total;
  }
}
