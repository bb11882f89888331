// Where each segment of booleans starts once packed: the running sum of ceil(length / 8).
// One that reaches outside the row is empty. One block walks through the segments. Latency bounds
// the speed.
//
// Constants: Index (type of the result).

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"
#include "common/scan.cuh"

struct Params {
  Integers starts;
  Index* byte_starts;
  int64_t width;
  int num_segments;
};

struct Shared {
  ItemScan<THREADS> scan;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    count_packed_bytes(const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  release_next_kernel();
  wait_for_prior_kernel();

  const auto bytes = [&](int64_t segment) {
    const int64_t begin = p.starts[segment], end = p.starts[segment + 1];
    return 0 <= begin && begin <= end && end <= p.width ? ceil_div(end - begin, 8) : 0;
  };
  const auto write_start = [&](int64_t segment, int64_t start, int64_t) {
    store_word(p.byte_starts + segment, Index(start));
  };
  const int64_t total = scan_items(shared.scan, p.num_segments, bytes, write_start);
  if (threadIdx.x == 0) write_start(p.num_segments, total, 0);
}
