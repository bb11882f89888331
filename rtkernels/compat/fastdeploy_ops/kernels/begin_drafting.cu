// Brings the draft model's slots into step with the target's, which are `base_model_*`. One block.

#include "totals.cuh"

struct Params {
  Ints<PER_SLOT> draft_tokens;
  Ints<PER_SLOT> input_ids;
  Ints<PER_SLOT> stop_flags;
  Ints<PER_SLOT> seq_lens_this_time;
  Ints<PER_SLOT> seq_lens_encoder;
  Ints<PER_SLOT> seq_lens_decoder;
  Ints<PER_SLOT> step_idx;
  Ints<PER_SLOT> batch_drop;
  Ints<PER_SLOT> base_model_draft_tokens;
  const Ints<PER_SLOT> accept_tokens;
  const Ints<PER_SLOT> accept_num;
  const Ints<PER_SLOT> base_model_seq_lens_decoder;
  const Ints<PER_SLOT> base_model_step_idx;
  const Ints<PER_SLOT> base_model_stop_flags;
  const Ints<PER_SLOT> base_model_is_block_step;
  Ints<> not_need_stop;
  int max_draft_token;
  bool truncate_first_token;
  bool splitwise_prefill;
  int slots;
};

// Each of these gives whether the slot drafts.

__device__ bool stop(const Params& p, int64_t slot) {
  p.stop_flags[slot] = true;
  p.seq_lens_this_time[slot] = 0;
  p.seq_lens_decoder[slot] = 0;
  p.seq_lens_encoder[slot] = 0;
  return false;
}

// The target's first token ends the prompt.
__device__ bool prefill(const Params& p, int64_t slot) {
  const int64_t length = p.seq_lens_encoder[slot] + !p.truncate_first_token;
  p.input_ids(slot, length - 1) = p.accept_tokens(slot, 0);
  p.seq_lens_this_time[slot] = length;
  p.stop_flags[slot] = false;
  return true;
}

// If every draft passed, the last has yet to be run. Else the rejected ones are forgotten.
__device__ bool decode(const Params& p, int64_t slot) {
  const int64_t accepted = p.accept_num[slot];
  if (accepted > p.max_draft_token) {
    p.draft_tokens(slot, 1) = p.accept_tokens(slot, p.max_draft_token);
    p.seq_lens_this_time[slot] = 2;
    return true;
  }
  if (p.stop_flags[slot]) {
    p.stop_flags[slot] = false;
    p.seq_lens_decoder[slot] = p.base_model_seq_lens_decoder[slot];
    p.step_idx[slot] = p.base_model_step_idx[slot];
  } else {
    p.seq_lens_decoder[slot] += accepted - p.max_draft_token;
    p.step_idx[slot] += accepted - p.max_draft_token;
  }
  p.draft_tokens(slot, 0) = p.accept_tokens(slot, accepted - 1);
  p.seq_lens_this_time[slot] = 1;
  return true;
}

extern "C" __global__ void begin_drafting(const __grid_constant__ Params p) {
  const int64_t running = total(p.slots, [&](int64_t slot) {
    const bool has_prompt = p.seq_lens_encoder[slot] > 0;
    if (p.splitwise_prefill) return has_prompt ? prefill(p, slot) : stop(p, slot);
    for (int64_t i = 1; i < p.base_model_draft_tokens.all.columns; ++i) {
      p.base_model_draft_tokens(slot, i) = -1;
    }
    if (p.base_model_stop_flags[slot] && p.base_model_is_block_step[slot])
      p.batch_drop[slot] = true;
    if (p.base_model_stop_flags[slot] || p.batch_drop[slot]) return stop(p, slot);
    if (p.base_model_step_idx[slot] != 0) return has_prompt ? prefill(p, slot) : decode(p, slot);
    p.seq_lens_this_time[slot] = 0;
    return false;
  });
  if (threadIdx.x == 0) p.not_need_stop[0] = running > 0;
}
