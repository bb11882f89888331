// Gives each decoding slot of the target as many tokens as its row of drafts holds.

#include "tensors.cuh"

struct Params {
  const Ints<PER_SLOT> base_model_draft_tokens;
  const Ints<PER_SLOT> base_model_seq_lens_encoder;
  const Ints<PER_SLOT> base_model_stop_flags;
  Ints<PER_SLOT> base_model_seq_lens_this_time;
  int slots;
};

extern "C" __global__ void end_drafting(const __grid_constant__ Params p) {
  for (int64_t slot : in_grid(p.slots)) {
    const bool has_stopped = p.base_model_stop_flags[slot];
    if (!has_stopped && p.base_model_seq_lens_encoder[slot] != 0) continue;
    int64_t count = 0;
    for (int64_t i = 0; i < p.base_model_draft_tokens.all.columns; ++i) {
      count += p.base_model_draft_tokens(slot, i) != -1;
    }
    p.base_model_seq_lens_this_time[slot] = has_stopped ? 0 : count;
  }
}
