// Each token's position and whether it is a prefill's, a block to a slot. A slot has a run for its
// chunk of the prompt, from 0, and then one for this step's tokens if it has any cached.

#include "totals.cuh"

struct Params {
  const Ints<PER_SLOT> seq_lens_encoder;
  const Ints<PER_SLOT> seq_lens_decoder;
  const Ints<PER_SLOT> seq_lens_this_time;
  Ints<> position_ids;
  Ints<> mask_encoder_batch;
  int slots;
};

extern "C" __global__ void list_positions(const __grid_constant__ Params p) {
  const auto count = [&](int64_t slot) {
    return p.seq_lens_encoder[slot] +
           (p.seq_lens_decoder[slot] > 0 ? int64_t(p.seq_lens_this_time[slot]) : 0);
  };
  const int64_t slot = blockIdx.x, start = total(slot, count), prompt = p.seq_lens_encoder[slot];
  for (int64_t i : in_block(lesser(count(slot), p.position_ids.all.rows))) {
    p.position_ids[start + i] = i < prompt ? i : p.seq_lens_decoder[slot] + i - prompt;
    p.mask_encoder_batch[start + i] = i < prompt;
  }
}
