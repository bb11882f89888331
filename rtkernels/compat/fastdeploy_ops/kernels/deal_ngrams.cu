// Copies what follows each match to the slot's drafts, within a budget of tokens for the step.
// Slots spend it in turn, each leaving one token for every slot to come. One block.

#include "totals.cuh"

struct Params {
  const Ints<PER_SLOT> matches;
  const Ints<PER_SLOT> input_ids;
  const Ints<PER_SLOT> pre_ids;
  const Ints<PER_SLOT> step_idx;
  const Ints<PER_SLOT> draft_token_num;
  const Ints<PER_SLOT> seq_lens_encoder;
  const Ints<PER_SLOT> seq_lens_decoder;
  const Ints<PER_SLOT> max_dec_len;
  Ints<PER_SLOT> draft_tokens;
  Ints<PER_SLOT> seq_lens_this_time;
  int budget;
  int slots;
};

extern "C" __global__ void deal_ngrams(const __grid_constant__ Params p) {
  int64_t reserved = total(p.slots, [&](int64_t slot) {
    return p.seq_lens_encoder[slot] > 0 || p.seq_lens_decoder[slot] > 0;
  });
  const auto decodes = [&](int64_t slot) {
    return p.seq_lens_encoder[slot] <= 0 && p.seq_lens_decoder[slot] != 0;
  };
  if (threadIdx.x == 0) {
    int64_t left = p.budget;
    for (int64_t slot = 0; slot < p.slots; ++slot) {
      if (decodes(slot)) {
        const int64_t spare = left - 1 - --reserved;
        const int64_t room =
            lesser(p.max_dec_len[slot] - p.step_idx[slot], p.draft_tokens.all.columns) - 1;
        const int64_t wanted = lesser(lesser(p.matches(slot, 2), p.draft_token_num[slot]), room);
        p.seq_lens_this_time[slot] = 1 + (spare > 1 ? greater(lesser(wanted, spare), 0) : 0);
      } else if (p.seq_lens_encoder[slot] <= 0) {
        p.seq_lens_this_time[slot] = 0;
      }
      left -= p.seq_lens_this_time[slot];
    }
  }
  __syncthreads();
  for (int64_t slot : in_block(p.slots)) {
    const Ints<PER_SLOT>& source = p.matches(slot, 0) ? p.input_ids : p.pre_ids;
    for (int64_t i = 1; decodes(slot) && i < p.seq_lens_this_time[slot]; ++i) {
      p.draft_tokens(slot, i) = source(slot, p.matches(slot, 1) + i - 1);
    }
  }
}
