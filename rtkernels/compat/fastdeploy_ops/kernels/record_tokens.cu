// Puts each running slot's newest tokens into its history, so that the last lies at `step_idx`.
// They are those that it accepted, or without `accept_num` the last of its input.

#include "tensors.cuh"

struct Params {
  Ints<PER_SLOT> pre_ids_all;
  const Ints<PER_SLOT> tokens;
  const Ints<PER_SLOT | OPTIONAL> accept_num;
  const Ints<PER_SLOT> stop_flags;
  const Ints<PER_SLOT> seq_lens_encoder;
  const Ints<PER_SLOT> seq_lens_decoder;
  const Ints<PER_SLOT> step_idx;
  int slots;
};

extern "C" __global__ void record_tokens(const __grid_constant__ Params p) {
  const bool has_drafts = p.accept_num.is_given();
  for (int64_t slot : in_grid(p.slots)) {
    const int64_t prompt = p.seq_lens_encoder[slot];
    if (p.stop_flags[slot] || (prompt == 0 && p.seq_lens_decoder[slot] == 0)) continue;
    const int64_t end =
        has_drafts ? lesser(p.accept_num[slot], p.tokens.all.columns) : greater(prompt, 1);
    for (int64_t back = 0; back < (has_drafts ? end : 1); ++back) {
      p.pre_ids_all(slot, p.step_idx[slot] - back) = p.tokens(slot, end - 1 - back);
    }
  }
}
