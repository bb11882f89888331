// Frees and deals out the blocks of the draft model's cache. While they do not suffice, the slot
// that holds the most stops drafting. One block.

#include "free_list.cuh"

struct Params {
  const Ints<PER_SLOT> base_model_stop_flags;
  Ints<PER_SLOT> stop_flags;
  Ints<PER_SLOT> batch_drop;
  Ints<PER_SLOT> seq_lens_this_time;
  Ints<PER_SLOT> seq_lens_decoder;
  Ints<PER_SLOT> block_tables;
  Ints<PER_SLOT> encoder_block_lens;
  Ints<PER_SLOT> used_list_len;
  Ints<> free_list;
  Ints<> free_list_len;
  Positive block_size;
  int max_draft_tokens;
  int slots;
};

extern "C" __global__ void step_draft_blocks(const __grid_constant__ Params p) {
  const auto has_finished = [&](int64_t slot) {
    return p.base_model_stop_flags[slot] || p.batch_drop[slot];
  };
  const auto needs_block = [&](int64_t slot) {
    return !has_finished(slot) && lacks_block(p, slot);
  };
  release_finished(p, has_finished);

  // A slot that is dropped while it holds blocks still counts among those in need.
  int64_t needed = total(p.slots, needs_block);
  for (int round = 0; round < p.slots && needed > p.free_list_len[0]; ++round) {
    const int64_t dropped = first_of_most(p, [&](int64_t slot) {
      const int64_t held = has_finished(slot) ? 0 : blocks_held(p, slot);
      return held > 0 ? 1 + held : needs_block(slot);
    });
    needed -= blocks_held(p, dropped) == 0;
    release_blocks(p, [&](int64_t slot) { return slot == dropped; }, [](int64_t) {});
    if (threadIdx.x == 0) {
      p.stop_flags[dropped] = true;
      p.batch_drop[dropped] = true;
      p.seq_lens_this_time[dropped] = 0;
      p.seq_lens_decoder[dropped] = 0;
      p.used_list_len[dropped] = 0;
    }
    __syncthreads();
  }
  give_blocks(p, needs_block);
}
