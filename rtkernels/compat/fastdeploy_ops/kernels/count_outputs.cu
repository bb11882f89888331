// How many rows of logits each slot needs: one for a prefill, and else one for each token.

#include "tensors.cuh"

struct Params {
  const Ints<PER_SLOT> seq_lens_this_time;
  const Ints<PER_SLOT> seq_lens_encoder;
  Ints<PER_SLOT> outputs;
  int slots;
};

extern "C" __global__ void count_outputs(const __grid_constant__ Params p) {
  for (int64_t slot : in_grid(p.slots)) {
    const int64_t tokens = p.seq_lens_this_time[slot];
    p.outputs[slot] = tokens != 0 && p.seq_lens_encoder[slot] != 0 ? 1 : tokens;
  }
}
