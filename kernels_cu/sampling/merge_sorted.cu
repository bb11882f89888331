// Merges each two neighbouring sorted stretches of a row's entries. A thread takes an entry, and
// finds by bisection how many of the other stretch are better. Latency bounds it.
//
// Constants: T (element type).

#include "common/ptx/sync.cuh"
#include "sampling/ranking.cuh"

struct Params {
  Rows<const uint64_t> entries;  // no two of a row are equal
  Ranking out;
  int k;
  int length;  // of a stretch: a power of two
};

extern "C" __global__ void __launch_bounds__(THREADS)
    merge_sorted(const __grid_constant__ Params p) {
  const uint32_t row_blocks = ceil_div(p.k, THREADS);
  const int row = blockIdx.x / row_blocks, i = blockIdx.x % row_blocks * THREADS + threadIdx.x;
  release_next_kernel();
  wait_for_prior_kernel();
  if (i >= p.k) return;

  const uint64_t* entries = p.entries.row(row);
  const uint64_t entry = load_word<uint64_t>(entries + i);
  const int own = i & -p.length, other = own ^ p.length;  // where the two stretches start
  int low = other, high = min(other + p.length, p.k);
  while (low < high) {
    const int middle = (low + high) / 2;
    if (load_word<uint64_t>(entries + middle) > entry) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  const int num_better = (i - own) + (low - other);
  p.out.put(row, min(own, other) + num_better, Best{entry});
}
