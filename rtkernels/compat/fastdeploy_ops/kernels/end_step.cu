// Counts a step's tokens as cached, and makes the last new one each slot's input. With drafts, the
// new ones are those accepted, and a slot that is pre-empted is left alone. Such a slot counts as
// running. One block.

#include "totals.cuh"

struct Params {
  const Ints<PER_SLOT> stop_flags;
  const Ints<PER_SLOT> is_block_step;
  const Ints<PER_SLOT> next_tokens;
  const Ints<PER_SLOT | OPTIONAL> accept_num;
  Ints<PER_SLOT | OPTIONAL> actual_draft_token_nums;
  Ints<PER_SLOT> seq_lens_this_time;
  Ints<PER_SLOT> seq_lens_encoder;
  Ints<PER_SLOT> seq_lens_decoder;
  Ints<PER_SLOT> input_ids;
  const Ints<> stop_nums;
  Ints<> not_need_stop;
  int slots;
};

// A slot gets two drafts more if all of its own passed, and else one fewer.
__device__ void adapt_drafts(const Params& p, int64_t slot) {
  const int64_t drafts = p.actual_draft_token_nums[slot], most = p.input_ids.all.columns - 1;
  const bool all_passed = p.accept_num[slot] - 1 == drafts;
  p.actual_draft_token_nums[slot] = all_passed ? lesser(drafts + 2, most) : greater(drafts - 1, 1);
}

extern "C" __global__ void end_step(const __grid_constant__ Params p) {
  const bool has_drafts = p.accept_num.is_given();
  const int64_t running = total(p.slots, [&](int64_t slot) {
    const bool has_stopped = p.stop_flags[slot], is_preempted = p.is_block_step[slot];
    if (has_drafts && is_preempted) return true;
    const int64_t prompt = p.seq_lens_encoder[slot];
    const int64_t count = has_drafts ? int64_t(p.accept_num[slot]) : 1;
    if (!has_drafts) {
      p.seq_lens_this_time[slot] = !has_stopped;
    } else if (prompt == 0 && p.seq_lens_this_time[slot] > 1) {
      adapt_drafts(p, slot);
    }
    const int64_t cached = p.seq_lens_decoder[slot] + (prompt > 0 ? prompt : count);
    p.seq_lens_decoder[slot] = has_stopped ? 0 : cached;
    p.seq_lens_encoder[slot] = 0;
    p.input_ids(slot, 0) = p.next_tokens(slot, count - 1);
    return !has_stopped || is_preempted;
  });
  if (threadIdx.x == 0) p.not_need_stop[0] = p.stop_flags.all.rows - running < p.stop_nums[0];
}
