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

// Gives the token's position in the draft model, or NONE if no more drafts are to follow it.
__device__ int append_draft(const Batch& batch, int slot, int token) {
  const Request request = batch.request(slot);
  if (token < 0 || request.num_drafts == request.draft_limit) return NONE;
  put(batch.drafts_of(slot), request.num_drafts, token);
  put(batch.num_drafts, slot, request.num_drafts + 1);
  // The draft model is one position behind: it pairs a token with the hidden state before it.
  const int position = request.length + request.num_drafts - 1;
  const bool goes_on = request.num_drafts + 1 < request.draft_limit;
  return goes_on && batch.kv_slot(slot, position) != NONE ? position : NONE;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    advance_draft(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_prior_kernel();

  const int slot = blockIdx.x * THREADS + threadIdx.x;
  if (slot <= p.batch.num_slots) put(p.next.cu_seqlens_q, slot, slot);
  if (slot >= p.batch.num_slots) return;

  const bool ran = get(p.step.outputs_of(slot), 0) >= 0;
  const int token = ran ? within(p.tokens[slot], NONE, MAX_INT32) : NONE;
  const int position = append_draft(p.batch, slot, token);
  p.next.put_row(slot, p.batch, slot, position, token);
  put(p.next.seq_lens, slot, position + 1);
  put(p.next.output_rows, slot, position == NONE ? NONE : slot);
}
