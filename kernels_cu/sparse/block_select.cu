// Lists the pages of the top_k blocks of keys of a token's head, in the order of their positions.
// The last `local_blocks` are kept whatever their scores. The grid is (token, head).
//
// Constants: BLOCK_KEYS, RUN_KEYS (as in block_scores.cu), MAX_TOP_K.

#include "common/ptx/sync.cuh"
#include "sampling/list.cuh"
#include "sparse/index_turn.cuh"

constexpr int BLOCK_RUNS = BLOCK_KEYS / RUN_KEYS;

struct Params {
  Turn turn;
  Rows<int32_t> table;  // [token, head, top_k * block_pages]
  int32_t* counts;
  int local_blocks;
  int block_pages;  // of the table, whose pages are no larger than a block
};

struct Shared {
  Lister lister;
  int32_t best[MAX_TOP_K];
};

// Leaves the numbers of the best `wanted` of the first `count` blocks in shared memory.
__device__ void list_best(const float* scores, int count, int wanted) {
  const auto run_at = [&](int index) {
    Run run = {index * RUN};
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      const float* runs = scores + min(run.first + i, count - 1) * BLOCK_RUNS;
      float greatest = -infinity();
#pragma unroll 8
      for (int j = 0; j < BLOCK_RUNS; ++j) greatest = fmaxf(greatest, load_word<float>(runs + j));
      run.values[i] = run.first + i < count ? greatest : -infinity();
    }
    return run;
  };
  Shared& shared = shared_memory<Shared>();
  shared.lister.list(shared.best, wanted, -infinity(), ceil_div(count, RUN), run_at);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    block_select(const __grid_constant__ Params params) {
  const Turn& turn = params.turn;
  release_next_kernel();
  wait_for_prior_kernel();

  const auto [request, count] = turn.candidates();
  const int blocks = ceil_div(count, BLOCK_KEYS), dropped = max(blocks - turn.top_k, 0);
  const int chosen = dropped > 0 ? turn.top_k - params.local_blocks : 0;
  if (chosen > 0)
    list_best(turn.scores.row(blockIdx.x, blockIdx.y), blocks - params.local_blocks, chosen);

  int32_t* pages = params.table.row(turn.token(), blockIdx.y);
  const int page_keys = BLOCK_KEYS / params.block_pages;
  for (int i = threadIdx.x; i < turn.top_k * params.block_pages; i += THREADS) {
    const int place = i / params.block_pages;
    const int block = place < chosen ? shared_memory<Shared>().best[place] : place + dropped;
    const int key = block * BLOCK_KEYS + i % params.block_pages * page_keys;
    const int slot = key < count ? turn.slot(request, key) : -1;
    store_word(pages + i, slot < 0 ? -1 : slot / page_keys);
  }
  if (threadIdx.x == 0 && blockIdx.y == 0)
    store_word(params.counts + turn.token(), count - dropped * BLOCK_KEYS);
}
