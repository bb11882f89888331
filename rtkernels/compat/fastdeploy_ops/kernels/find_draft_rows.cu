// Lists the rows of hidden states that the draft model reads next, a block to a slot. They are the
// target's, or with `step_idx` those of its own last pass.

#include "totals.cuh"

struct Params {
  const Ints<PER_SLOT> seq_lens_this_time;
  const Ints<PER_SLOT> last_seq_lens_this_time;  // of the pass that made the rows
  const Ints<PER_SLOT | OPTIONAL> seq_lens_encoder;
  const Ints<PER_SLOT | OPTIONAL> base_model_seq_lens_encoder;
  const Ints<PER_SLOT | OPTIONAL> accept_nums;
  const Ints<PER_SLOT | OPTIONAL> step_idx;
  Ints<> rows;
  Ints<> num_rows;
  int actual_draft_token_num;
  int slots;
};

// Of a slot's `count` rows, those from `first` on are kept.
struct Span {
  int64_t count, first, kept;
};

// All of a prefill, and of a decode the last accepted, or the last two if every draft passed.
__device__ Span target_span(const Params& p, int64_t slot) {
  const int64_t prompt = p.seq_lens_encoder[slot], accepted = p.accept_nums[slot];
  if (prompt > 0) return {prompt, 0, prompt};
  if (p.base_model_seq_lens_encoder[slot] != 0) return {0, 0, 0};
  const int64_t kept =
      p.seq_lens_this_time[slot] == 0 ? 0 : 1 + (accepted > p.actual_draft_token_num);
  return {p.last_seq_lens_this_time[slot], accepted - kept, kept};
}

// The last, if the slot goes on. A prefill has left only that one.
__device__ Span own_span(const Params& p, int64_t slot) {
  const int64_t goes_on = p.seq_lens_this_time[slot] > 0, made = p.last_seq_lens_this_time[slot];
  const int64_t count = p.step_idx[slot] == 1 ? goes_on || made > 0 : made;
  return {count, count - 1, goes_on};
}

__device__ Span span_of(const Params& p, int64_t slot) {
  return p.step_idx.is_given() ? own_span(p, slot) : target_span(p, slot);
}

extern "C" __global__ void find_draft_rows(const __grid_constant__ Params p) {
  const int64_t slot = blockIdx.x;
  const int64_t source = total(slot, [&](int64_t other) { return span_of(p, other).count; });
  const int64_t start = total(slot, [&](int64_t other) { return span_of(p, other).kept; });
  const Span span = span_of(p, slot);
  for (int64_t i : in_block(lesser(span.kept, p.rows.all.rows)))
    p.rows[start + i] = source + span.first + i;
  if (threadIdx.x == 0 && slot == p.slots - 1) p.num_rows[0] = start + span.kept;
}
