// Frees and deals out the blocks of the target's cache. While they do not suffice, the slot that
// holds the most is pre-empted. The last such slot comes back, as a prefill, when there is room.
// One block.

#include "free_list.cuh"

struct Params {
  Ints<PER_SLOT> stop_flags;
  Ints<PER_SLOT> seq_lens_this_time;
  Ints<PER_SLOT> seq_lens_encoder;
  Ints<PER_SLOT> seq_lens_decoder;
  Ints<PER_SLOT> block_tables;
  Ints<PER_SLOT> encoder_block_lens;
  Ints<PER_SLOT> is_block_step;
  Ints<PER_SLOT> used_list_len;
  Ints<PER_SLOT> input_ids;
  Ints<PER_SLOT> first_token_ids;
  Ints<PER_SLOT> accept_num;
  const Ints<PER_SLOT> ori_seq_lens_encoder;
  const Ints<PER_SLOT> pre_ids;
  const Ints<PER_SLOT> step_idx;
  Ints<> step_block_list;  // a stack of the pre-empted slots
  Ints<> step_lens;
  Ints<> recover_block_list;
  Ints<> free_list;
  Ints<> free_list_len;
  Positive block_size;
  int max_draft_tokens;
  int slots;
};

__device__ int64_t most_blocks(const Params& p) { return p.input_ids.all.columns / p.block_size; }

// `used_list_len` stays, to tell how many blocks the slot needs to come back.
__device__ void preempt(const Params& p, int64_t victim) {
  release_blocks(p, [&](int64_t slot) { return slot == victim; }, [](int64_t) {});
  if (threadIdx.x == 0) {
    p.step_block_list[p.step_lens[0]] = victim;
    p.step_lens[0] += 1;
    p.stop_flags[victim] = true;
    p.is_block_step[victim] = true;
    p.seq_lens_this_time[victim] = 0;
    p.seq_lens_decoder[victim] = 0;
    p.accept_num[victim] = 0;
  }
  __syncthreads();
}

// It gets one block more than it had, or it would be the next to go.
__device__ void recover_last(const Params& p) {
  const int64_t waiting = p.step_lens[0], height = p.free_list_len[0];
  if (waiting <= 0) return;
  const int64_t slot = p.step_block_list[waiting - 1], first = p.encoder_block_lens[slot];
  const int64_t blocks = lesser(blocks_held(p, slot) + 1, most_blocks(p) - first);
  if (blocks > height) return;

  const int64_t prompt = p.ori_seq_lens_encoder[slot];
  const int64_t answer = lesser(p.step_idx[slot], p.input_ids.all.columns);
  for (int64_t i : in_block(blocks)) p.block_tables(slot, first + i) = p.free_list[height - 1 - i];
  for (int64_t i : in_block(answer)) p.input_ids(slot, prompt + i) = p.pre_ids(slot, i + 1);
  __syncthreads();
  if (threadIdx.x > 0) return;
  p.input_ids(slot, 0) = p.first_token_ids[slot];
  p.seq_lens_this_time[slot] = prompt + answer;
  p.seq_lens_encoder[slot] = prompt + answer;
  p.stop_flags[slot] = false;
  p.is_block_step[slot] = false;
  p.used_list_len[slot] = blocks;
  p.free_list_len[0] = height - blocks;
  p.step_block_list[waiting - 1] = -1;
  p.step_lens[0] = waiting - 1;
  p.recover_block_list[0] = slot;
}

extern "C" __global__ void step_target_blocks(const __grid_constant__ Params p) {
  const auto has_finished = [&](int64_t slot) {
    return p.stop_flags[slot] && !p.is_block_step[slot];
  };
  const auto needs_block = [&](int64_t slot) {
    return !p.stop_flags[slot] && p.seq_lens_this_time[slot] != 0 && lacks_block(p, slot);
  };
  for (int64_t slot : in_block(p.slots)) {
    if (has_finished(slot)) p.first_token_ids[slot] = -1;
  }
  release_finished(p, has_finished);

  // A slot at its last block is about to end, so others go first. Last are those that hold none.
  const auto claim = [&](int64_t slot) -> int64_t {
    const int64_t held = p.is_block_step[slot] ? 0 : blocks_held(p, slot);
    return held == 0 ? needs_block(slot) : held == most_blocks(p) ? 2 : 2 + held;
  };
  while (total(p.slots, needs_block) > greater(p.free_list_len[0], 0))
    preempt(p, first_of_most(p, claim));
  give_blocks(p, needs_block);
  recover_last(p);
}
