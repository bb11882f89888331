// Appends a draft to each request that the draft model ran for, and makes the model's next step,
// in which row i is slot i's. A thread takes a request. Latency bounds the speed.

#include "common/arrays.cuh"
#include "common/limits.cuh"
#include "common/ptx/sync.cuh"
#include "serving/batch.cuh"

struct Params {
  Batch batch;
  Step step;
  Integers tokens;
  Step next;
};

// Whether more drafts are to follow this one.
__device__ bool append_draft(const Batch& batch, int slot, int token) {
  const Request request = batch.request(slot);
  if (token < 0 || request.num_drafts == request.draft_limit) return false;
  put(batch.drafts_of(slot), request.num_drafts, token);
  put(batch.num_drafts, slot, request.num_drafts + 1);
  return request.num_drafts + 1 < request.draft_limit;
}

// Where the draft model takes the token that came from a row, or NONE if it has no page there.
__device__ int position_after(const Params& p, int slot, int row) {
  const int position = within(get(p.step.positions, row), NONE, p.batch.max_len) + 1;
  return p.batch.kv_slot(slot, position) != NONE ? position : NONE;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    advance_draft(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_prior_kernel();

  const int slot = blockIdx.x * THREADS + threadIdx.x;
  const int row = slot < p.batch.num_slots ? get(p.step.outputs_of(slot), 0) : NONE;
  const bool ran = 0 <= row && row < p.step.num_rows;
  const int token = ran ? within(p.tokens[slot], NONE, MAX_INT32) : NONE;
  const bool goes_on = ran && append_draft(p.batch, slot, token);
  p.next.put_slot(slot, p.batch, goes_on ? position_after(p, slot, row) : NONE, token);
}
