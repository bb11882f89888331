// The tokens and output rows of a draft model's first pass, which has the rows of the target's
// step. A thread takes one of each. Latency bounds the speed.

#include "common/ptx/sync.cuh"
#include "serving/batch.cuh"

struct Params {
  Batch batch;
  Step step;
  int* tokens;
  int* output_rows;
};

// The token that came after a row's, unless the row's was a rejected draft.
__device__ int next_token(const Batch& batch, const Step& step, int row) {
  const int slot = get(step.requests, row), position = get(step.positions, row);
  if (slot < 0 || slot >= batch.num_slots || position < 0) return NONE;
  const bool is_known = position < batch.request(slot).length - 1;
  return is_known ? get(batch.tokens_of(slot), position + 1) : NONE;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    begin_draft(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_prior_kernel();

  const int index = blockIdx.x * THREADS + threadIdx.x;
  if (index < p.step.num_rows) put(p.tokens, index, next_token(p.batch, p.step, index));

  if (index >= p.batch.num_slots) return;
  const Request request = p.batch.request(index);
  const int row = p.step.span(index).row_of(request.length - 2);  // whose next token is the last
  put(p.output_rows, index, request.draft_limit > 0 ? row : NONE);
}
