// Counts the accepted tokens as cached, makes the last one each slot's input, and adapts how many
// drafts it gets. A slot that is pre-empted is left alone, and counts as running. One block.

#include "totals.cuh"

struct Params {
  Ints<PER_SLOT> seq_lens_encoder;
  Ints<PER_SLOT> seq_lens_decoder;
  Ints<PER_SLOT> draft_tokens;
  Ints<PER_SLOT> actual_draft_token_nums;
  const Ints<PER_SLOT> accept_tokens;
  const Ints<PER_SLOT> accept_num;
  const Ints<PER_SLOT> stop_flags;
  const Ints<PER_SLOT> seq_lens_this_time;
  const Ints<PER_SLOT> is_block_step;
  const Ints<> stop_nums;
  Ints<> not_need_stop;
  int slots;
};

extern "C" __global__ void end_verified_step(const __grid_constant__ Params p) {
  const int64_t running = total(p.slots, [&](int64_t slot) {
    if (p.is_block_step[slot]) return true;
    const int64_t prompt = p.seq_lens_encoder[slot], accepted = p.accept_num[slot];
    if (prompt == 0 && p.seq_lens_this_time[slot] > 1) {
      const int64_t drafts = p.actual_draft_token_nums[slot], most = p.draft_tokens.all.columns - 1;
      const bool all_passed = accepted - 1 == drafts;
      p.actual_draft_token_nums[slot] =
          all_passed ? lesser(drafts + 2, most) : greater(drafts - 1, 1);
    }
    const bool has_stopped = p.stop_flags[slot];
    const int64_t cached = p.seq_lens_decoder[slot] + (prompt == 0 ? accepted : prompt);
    p.seq_lens_decoder[slot] = has_stopped ? 0 : cached;
    p.seq_lens_encoder[slot] = 0;
    p.draft_tokens(slot, 0) = p.accept_tokens(slot, accepted - 1);
    return !has_stopped;
  });
  if (threadIdx.x == 0) p.not_need_stop[0] = p.stop_flags.all.rows - running < p.stop_nums[0];
}
