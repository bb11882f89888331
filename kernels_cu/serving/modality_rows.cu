// Lists the rows of text tokens (type 0) and those of the others (types above 0), in order. Block 0
// takes the one list and block 1 the other. Latency bounds the speed.

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"
#include "common/scan.cuh"

struct Params {
  Integers token_types;
  int* rows[2];
  int* counts;
  int num_tokens;
};

struct Shared {
  ItemScan<THREADS> scan;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    modality_rows(const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  release_next_kernel();
  wait_for_prior_kernel();

  int* const rows = p.rows[blockIdx.x];
  const auto belongs = [&](int row) { return min(p.token_types[row], int64_t(1)) == blockIdx.x; };
  const auto list = [&](int row, int before, bool is_listed) {
    if (is_listed) store_word(rows + before, row);
  };
  const int64_t count = scan_items(shared.scan, p.num_tokens, belongs, list);
  for (int64_t i = count + threadIdx.x; i < p.num_tokens; i += THREADS) store_word(rows + i, -1);
  if (threadIdx.x == 0) store_word(p.counts + blockIdx.x, int(count));
}
