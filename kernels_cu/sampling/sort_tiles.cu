// Sorts each tile of a row's entries, the best first. Barriers bound the speed.
//
// Constants: T (element type), TILE (entries per block).

#include "common/ptx/sync.cuh"
#include "common/sort.cuh"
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
  const int padded = sorted_size(count);  // with the worst entry
  release_next_kernel();
  wait_for_prior_kernel();

  for (int i = threadIdx.x; i < padded; i += THREADS) {
    entries[i] = i < count ? load_word<uint64_t>(p.entries.row(row) + first + i) : 0;
  }
  sort_keys(entries, padded, [](uint64_t a, uint64_t b) { return a > b; });
  for (int i = threadIdx.x; i < count; i += THREADS) p.out.put(row, first + i, Best{entries[i]});
}
