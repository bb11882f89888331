// Takes the draft model's last token of each slot as its next input and as the target's next draft.
// One block.

#include "totals.cuh"

struct Params {
  const Ints<> inter_next_tokens;
  const Ints<> end_ids;
  Ints<PER_SLOT> draft_tokens;
  Ints<PER_SLOT> pre_ids;
  Ints<PER_SLOT> seq_lens_this_time;
  Ints<PER_SLOT> seq_lens_encoder;
  Ints<PER_SLOT> seq_lens_decoder;
  Ints<PER_SLOT> step_idx;
  Ints<PER_SLOT> stop_flags;
  Ints<PER_SLOT> base_model_draft_tokens;
  const Ints<PER_SLOT> output_cum_offsets;
  const Ints<PER_SLOT> max_dec_len;
  Ints<> not_need_stop;
  Positive max_seq_len;
  int substep;
  bool stops_all;
  int slots;
};

// Gives whether the slot goes on.
__device__ bool take_token(const Params& p, int64_t slot) {
  const int64_t row = slot * p.max_seq_len - p.output_cum_offsets[slot];
  const int64_t tokens = p.seq_lens_this_time[slot], prompt = p.seq_lens_encoder[slot];
  const bool decodes = p.seq_lens_decoder[slot] > 0 && prompt <= 0;
  const int64_t outputs = decodes ? lesser(tokens, p.pre_ids.all.columns) : 1;
  const int64_t first = decodes ? p.step_idx[slot] + 1 : 1;
  for (int64_t i = 0; i < outputs; ++i) p.pre_ids(slot, first + i) = p.inter_next_tokens[row + i];
  p.seq_lens_decoder[slot] += decodes ? tokens : prompt;
  p.step_idx[slot] += outputs;

  const int64_t token = p.inter_next_tokens[row + outputs - 1];
  p.draft_tokens(slot, 0) = token;
  p.base_model_draft_tokens(slot, p.substep + 1) = token;
  if (p.stops_all || p.end_ids.has(token)) return false;
  if (p.step_idx[slot] < p.max_dec_len[slot]) return true;
  p.draft_tokens(slot, tokens - 1) = p.end_ids[0];
  p.base_model_draft_tokens(slot, p.substep + 1) = p.end_ids[0];
  return false;
}

extern "C" __global__ void advance_drafting(const __grid_constant__ Params p) {
  const int64_t running = total(p.slots, [&](int64_t slot) {
    if (p.stop_flags[slot]) {
      p.draft_tokens(slot, 0) = -1;
      p.base_model_draft_tokens(slot, p.substep + 1) = -1;
    }
    const bool goes_on = !p.stop_flags[slot] && take_token(p, slot);
    p.stop_flags[slot] = !goes_on;
    p.seq_lens_this_time[slot] = goes_on;
    p.seq_lens_encoder[slot] = 0;
    return goes_on;
  });
  if (threadIdx.x == 0) p.not_need_stop[0] = running > 0;
}
