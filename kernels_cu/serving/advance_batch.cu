// Takes a step's tokens into the batch. A warp takes a request: it appends one token after another
// while they confirm its drafts, and its lanes share the stops. Latency bounds the speed.

#include "common/ptx/sync.cuh"
#include "common/table.cuh"
#include "serving/batch.cuh"

// Each sequence ends at its first negative token.
struct Sequences {
  Table tokens;  // [slots, count, width]
  int count;
  int width;

  // Whether the `length` tokens of `text` end with one of this lane's share.
  __device__ bool end(int slot, const int* text, int length) const {
    for (int sequence = threadIdx.x % WARP_SIZE; sequence < count; sequence += WARP_SIZE) {
      int size = 0;
      while (size < width && tokens(slot, sequence, size) >= 0) ++size;
      bool matches = 0 < size && size <= length;
      for (int i = 1; matches && i <= size; ++i) {
        matches = tokens(slot, sequence, size - i) == get(text, length - i);
      }
      if (matches) return true;
    }
    return false;
  }
};

struct Params {
  Batch batch;
  Step step;
  Table tokens;  // [slots, num_tokens]
  Sequences stop_tokens;
  Sequences stop_sequences;
  int num_tokens;
  bool adapt_drafts;
};

struct Outcome {
  int length;
  int num_accepted;
  Status status;
};

__device__ Outcome append_tokens(const Params& p, int slot, Request request, int num_drafts) {
  int* const history = p.batch.tokens_of(slot);
  const int* const answer = history + request.prompt_len;
  Outcome outcome = {request.length, 0, RUNNING};
  for (int i = 0; i < p.num_tokens && outcome.status == RUNNING; ++i) {
    const int64_t token = p.tokens(slot, i);
    if (token < 0) break;
    if (threadIdx.x % WARP_SIZE == 0) put(history, outcome.length, int(token));
    __syncwarp();
    const int count = ++outcome.length - request.prompt_len;
    const bool stops =
        p.stop_tokens.end(slot, answer, count) || p.stop_sequences.end(slot, answer, count);
    if (outcome.length == request.max_len) outcome.status = AT_LIMIT;
    if (__any_sync(FULL_WARP, stops)) outcome.status = STOPPED;
    if (i == num_drafts || token != get(p.batch.drafts_of(slot), i)) break;
    ++outcome.num_accepted;
  }
  return outcome;
}

__device__ void adapt_draft_limit(const Batch& batch, int slot, bool accepted_all) {
  const int64_t limit = get(batch.draft_limits, slot);
  put(batch.draft_limits, slot, within(accepted_all ? limit + 2 : limit - 1, 1, batch.max_drafts));
}

extern "C" __global__ void __launch_bounds__(THREADS)
    advance_batch(const __grid_constant__ Params p) {
  const Batch& batch = p.batch;
  release_next_kernel();
  wait_for_prior_kernel();

  const int slot = (blockIdx.x * THREADS + threadIdx.x) / WARP_SIZE;
  if (slot >= batch.num_slots) return;
  const Request request = batch.request(slot);
  const Span span = p.step.span(slot);
  if (!request.runs || span.start != request.cached_len || span.end == span.start) return;

  const int num_drafts = within(span.end - request.length, 0, request.num_drafts);
  Outcome outcome = {request.length, 0, RUNNING};
  if (span.end >= request.length) outcome = append_tokens(p, slot, request, num_drafts);
  __syncwarp();  // every lane has read the request
  if (threadIdx.x % WARP_SIZE > 0) return;

  for (int rejected = outcome.length; rejected < request.length + num_drafts; ++rejected) {
    put(batch.tokens_of(slot), rejected, NONE);
  }
  put(batch.lengths, slot, outcome.length);
  put(batch.cached_lens, slot, min(span.end, outcome.length - 1));
  put(batch.status, slot, outcome.status);
  put(batch.num_drafts, slot, 0);
  if (p.adapt_drafts && num_drafts > 0) {
    adapt_draft_limit(batch, slot, outcome.num_accepted == num_drafts);
  }
}
