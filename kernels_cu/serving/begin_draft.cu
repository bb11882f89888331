// A draft model's first pass. If it is shifted, it has the rows of the target's step, and only its
// tokens and output rows are new; a thread takes one of each. Otherwise it has each request's last
// token. Latency bounds the speed.

#include "common/ptx/sync.cuh"
#include "serving/batch.cuh"

struct Params {
  Batch batch;
  Step step;
  Step next;
  bool shifted;
};

// The token that came after a row's, unless the row's was a rejected draft.
__device__ int next_token(const Batch& batch, const Step& step, int row) {
  const int slot = get(step.requests, row), position = get(step.positions, row);
  if (slot < 0 || slot >= batch.num_slots || position < 0) return NONE;
  const bool is_known = position < batch.request(slot).length - 1;
  return is_known ? get(batch.tokens_of(slot), position + 1) : NONE;
}

// The row that gave a request its last token, if drafts can follow that.
__device__ int last_row(const Batch& batch, const Step& step, int slot) {
  const Request request = batch.request(slot);
  return request.draft_limit > 0 ? step.span(slot).row_of(request.length - 2) : NONE;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    begin_draft(const __grid_constant__ Params p) {
  const Batch& batch = p.batch;
  release_next_kernel();
  wait_for_prior_kernel();

  const int index = blockIdx.x * THREADS + threadIdx.x;
  const int row = index < batch.num_slots ? last_row(batch, p.step, index) : NONE;
  if (p.shifted) {
    if (index < p.step.num_rows) put(p.next.tokens, index, next_token(batch, p.step, index));
    if (index < batch.num_slots) put(p.next.output_rows, index, row);
  } else if (row == NONE) {
    p.next.put_slot(index, batch, NONE, NONE);
  } else {
    const int position = batch.request(index).length - 1;
    p.next.put_slot(index, batch, position, get(batch.tokens_of(index), position));
  }
}
