// Bans the end tokens in the rows of logits that come before `min_len`, and finds the slot whose
// history penalises each row, or -1.

#include "tensors.cuh"

struct Params {
  Reals<> logits;
  Ints<> requests;
  const Ints<PER_SLOT> cur_len;
  const Ints<PER_SLOT> min_len;
  const Ints<PER_SLOT> output_cum_offsets;
  const Ints<> eos_token_id;
  const Ints<> output_padding_offset;
  float banned;
  Positive max_seq_len;
  int slots;
};

extern "C" __global__ void ban_early_ends(const __grid_constant__ Params p) {
  for (int64_t row : in_grid(p.logits.all.rows)) {
    const int64_t slot = (row + p.output_padding_offset[row]) / p.max_seq_len;
    const bool counts = slot < p.slots && p.cur_len[slot] >= 0;
    p.requests[row] = counts ? slot : -1;
    const int64_t draft = row - (slot * p.max_seq_len - p.output_cum_offsets[slot]);
    if (!counts || p.cur_len[slot] + draft >= p.min_len[slot]) continue;
    for (int64_t i = 0; i < p.eos_token_id.all.rows; ++i)
      p.logits(row, p.eos_token_id[i]) = p.banned;
  }
}
