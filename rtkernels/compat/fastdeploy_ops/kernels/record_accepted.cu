// Puts each running slot's accepted tokens into its history, so that the last lies at `step_idx`.

#include "tensors.cuh"

struct Params {
  Ints<PER_SLOT> pre_ids_all;
  const Ints<PER_SLOT> accept_tokens;
  const Ints<PER_SLOT> accept_num;
  const Ints<PER_SLOT> stop_flags;
  const Ints<PER_SLOT> seq_lens_encoder;
  const Ints<PER_SLOT> seq_lens_decoder;
  const Ints<PER_SLOT> step_idx;
  int slots;
};

extern "C" __global__ void record_accepted(const __grid_constant__ Params p) {
  for (int64_t slot : in_grid(p.slots)) {
    if (p.stop_flags[slot]) continue;
    if (p.seq_lens_encoder[slot] == 0 && p.seq_lens_decoder[slot] == 0) continue;
    const int64_t count = lesser(p.accept_num[slot], p.accept_tokens.all.columns);
    const int64_t first = p.step_idx[slot] + 1 - count;
    for (int64_t i = 0; i < count; ++i) p.pre_ids_all(slot, first + i) = p.accept_tokens(slot, i);
  }
}
