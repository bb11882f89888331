// Empties every slot, and stacks the pages so that the first is given out first. The threads
// stride over each array in turn. Memory bounds the speed.

#include "common/arrays.cuh"
#include "common/limits.cuh"
#include "common/ptx/sync.cuh"
#include "serving/batch.cuh"

struct Params {
  Batch batch;
  Integers pages;
};

extern "C" __global__ void __launch_bounds__(THREADS) new_batch(const __grid_constant__ Params p) {
  const Batch& batch = p.batch;
  release_next_kernel();
  wait_for_prior_kernel();

  const int64_t first = blockIdx.x * THREADS + threadIdx.x, stride = gridDim.x * THREADS;
  const auto fill = [&](int* array, int64_t width, int value) {
    for (int64_t i = first; i < batch.num_slots * width; i += stride) put(array, i, value);
  };
  fill(batch.tokens, batch.max_len, NONE);
  fill(batch.lengths, 1, 0);
  fill(batch.prompt_lens, 1, 0);
  fill(batch.max_lens, 1, 0);
  fill(batch.cached_lens, 1, 0);
  fill(batch.ids, 1, NONE);
  fill(batch.status, 1, EMPTY);
  fill(batch.num_published, 1, NONE);
  fill(batch.drafts, batch.max_drafts, NONE);
  fill(batch.num_drafts, 1, 0);
  fill(batch.draft_limits, 1, batch.max_drafts);
  fill(batch.block_table, batch.table_width, NONE);
  fill(batch.num_held, 1, 0);

  for (int64_t i = first; i < batch.num_pages; i += stride) {
    put(batch.free_pages, i, within(p.pages[batch.num_pages - 1 - i], NONE, MAX_INT32));
  }
  if (first == 0) put(batch.num_free, 0, batch.num_pages);
}
