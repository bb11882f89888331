// Counts a step's tokens as cached, and makes each slot's next token its input. One block.

#include "totals.cuh"

struct Params {
  const Ints<PER_SLOT> stop_flags;
  const Ints<PER_SLOT> is_block_step;
  const Ints<PER_SLOT> next_tokens;
  Ints<PER_SLOT> seq_lens_this_time;
  Ints<PER_SLOT> seq_lens_encoder;
  Ints<PER_SLOT> seq_lens_decoder;
  Ints<PER_SLOT> input_ids;
  const Ints<> stop_nums;
  Ints<> not_need_stop;
  int slots;
};

extern "C" __global__ void end_step(const __grid_constant__ Params p) {
  const int64_t running = total(p.slots, [&](int64_t slot) {
    const bool has_stopped = p.stop_flags[slot];
    const int64_t cached = p.seq_lens_decoder[slot] + greater(p.seq_lens_encoder[slot], 1);
    p.seq_lens_decoder[slot] = has_stopped ? 0 : cached;
    p.seq_lens_this_time[slot] = !has_stopped;
    p.seq_lens_encoder[slot] = 0;
    p.input_ids(slot, 0) = p.next_tokens[slot];
    return !has_stopped || p.is_block_step[slot];
  });
  if (threadIdx.x == 0) p.not_need_stop[0] = p.stop_flags.all.rows - running < p.stop_nums[0];
}
