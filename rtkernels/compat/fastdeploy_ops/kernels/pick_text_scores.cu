// Each slot's last row of scores that leave out the image tokens, a block to a slot. The slot of
// `max_seq_len_index` has those tokens; it gives zeros if it has no others. An idle slot gives
// ones.

#include "tensors.cuh"

struct Params {
  const Ints<> max_seq_len;
  const Ints<> max_seq_len_index;
  const Ints<> mm_token_num_len;
  const Ints<> cu_seqlens_q;
  const Ints<PER_SLOT> seq_lens_this_time;
  const Reals<> score_text;
  Reals<PER_SLOT> output;
  int slots;
};

extern "C" __global__ void pick_text_scores(const __grid_constant__ Params p) {
  const int64_t slot = blockIdx.x, owner = p.max_seq_len_index[0], images = p.mm_token_num_len[0];
  const int64_t row = p.cu_seqlens_q[slot + 1] - 1 - (slot >= owner ? images : 0);
  const bool has_no_text = slot == owner && p.max_seq_len[0] == images;
  const bool is_idle = p.seq_lens_this_time[slot] == 0;
  for (int64_t i : in_block(p.output.all.columns)) {
    p.output(slot, i) = has_no_text ? 0.0f : is_idle ? 1.0f : float(p.score_text(row, i));
  }
}
