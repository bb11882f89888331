// Puts each running slot's last input token into its history.

#include "tensors.cuh"

struct Params {
  Ints<PER_SLOT> pre_ids_all;
  const Ints<PER_SLOT> input_ids;
  const Ints<PER_SLOT> seq_lens_encoder;
  const Ints<PER_SLOT> seq_lens_decoder;
  const Ints<PER_SLOT> step_idx;
  const Ints<PER_SLOT> stop_flags;
  int slots;
};

extern "C" __global__ void record_inputs(const __grid_constant__ Params p) {
  for (int64_t slot : in_grid(p.slots)) {
    const int64_t prompt = p.seq_lens_encoder[slot];
    if (p.stop_flags[slot] || (prompt == 0 && p.seq_lens_decoder[slot] == 0)) continue;
    p.pre_ids_all(slot, p.step_idx[slot]) = p.input_ids(slot, greater(prompt - 1, 0));
  }
}
