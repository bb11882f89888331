// Sorts each tile of a row's entries, the best first: a bitonic network in shared memory, whose
// barriers bound the speed.
//
// Constants: T (element type), TILE (entries per block).

#include "common/ptx/sync.cuh"
#include "sampling/ranking.cuh"

struct Params {
  Rows<const uint64_t> entries;
  Ranking out;
  int k;
};

struct Shared {
  uint64_t entries[TILE];
};

extern "C" __global__ void __launch_bounds__(THREADS) sort_tiles(const __grid_constant__ Params p) {
  uint64_t* entries = shared_memory<Shared>().entries;
  const uint32_t row_tiles = ceil_div(p.k, TILE);
  const int row = blockIdx.x / row_tiles, first = blockIdx.x % row_tiles * TILE;
  const int count = min(p.k - first, TILE);
  const int padded = 1 << (32 - __clz(count - 1));  // to a power of two, with the worst entry
  release_next_kernel();
  wait_for_prior_kernel();

  for (int i = threadIdx.x; i < padded; i += THREADS) {
    entries[i] = i < count ? load_word<uint64_t>(p.entries.row(row) + first + i) : 0;
  }
  __syncthreads();
  for (int length = 2; length <= padded; length *= 2) {
    for (int distance = length / 2; distance > 0; distance /= 2) {
      for (int pair = threadIdx.x; pair < padded / 2; pair += THREADS) {
        const int i = 2 * pair - (pair & (distance - 1));
        const uint64_t a = entries[i], b = entries[i + distance];
        const bool descends = (i & length) == 0;
        if ((a < b) == descends) {
          entries[i] = b;
          entries[i + distance] = a;
        }
      }
      __syncthreads();
    }
  }
  for (int i = threadIdx.x; i < count; i += THREADS) p.out.put(row, first + i, Best{entries[i]});
}
