// Fills a step's rows and output rows, from the lengths that schedule_step.cu chose. A thread takes
// one of each. Latency bounds the speed.

#include "common/ptx/sync.cuh"
#include "common/segments.cuh"
#include "serving/batch.cuh"

struct Params {
  Batch batch;
  Step step;
};

__device__ void fill_row(const Batch& batch, const Step& step, int row) {
  if (row >= get(step.cu_seqlens_q, batch.num_slots)) {
    return step.put_row(row, batch, NONE, NONE, NONE);
  }
  const int slot = segment_of(step.cu_seqlens_q, batch.num_slots, row);
  const Span span = step.span(slot);
  const int position = span.start + (row - span.first_row), length = batch.request(slot).length;
  int* const history = batch.tokens_of(slot);
  // Drafts join the history for this step, so that penalties see those before each row.
  if (position >= length) put(history, position, get(batch.drafts_of(slot), position - length));
  step.put_row(row, batch, slot, position, get(history, position));
}

extern "C" __global__ void __launch_bounds__(THREADS)
    pack_tokens(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_prior_kernel();

  const int index = blockIdx.x * THREADS + threadIdx.x;
  if (index < p.step.num_rows) fill_row(p.batch, p.step, index);

  const int slot = index / p.step.num_outputs, output = index % p.step.num_outputs;
  if (slot >= p.batch.num_slots) return;
  const int position = p.batch.request(slot).length - 1 + output;
  put(p.step.output_rows, index, p.step.span(slot).row_of(position));
}
