// The cache's blocks that slots get as they decode. A slot's `used_list_len` of them follow its
// `encoder_block_lens` in its table, and the free ones are a stack. One block of threads runs these
// together, and each ends with a barrier.
#pragma once

#include "totals.cuh"

// Where in its table the block lies that a slot's next step may reach.
template <typename Params>
__device__ int64_t block_ahead(const Params& p, int64_t slot) {
  return (p.seq_lens_decoder[slot] + p.max_draft_tokens + 1) / p.block_size;
}

template <typename Params>
__device__ bool lacks_block(const Params& p, int64_t slot) {
  const int64_t index = block_ahead(p, slot);
  return index < p.block_tables.all.columns && p.block_tables(slot, index) == -1;
}

template <typename Params>
__device__ int64_t blocks_held(const Params& p, int64_t slot) {
  return greater(lesser(p.used_list_len[slot], p.block_tables.all.columns), 0);
}

// Takes back the blocks of the slots that are chosen, and calls `then(slot)` if there were any.
template <typename Params, typename Chosen, typename Then>
__device__ void release_blocks(const Params& p, Chosen is_chosen, Then then) {
  const int64_t height = p.free_list_len[0];
  const auto held = [&](int64_t slot) { return is_chosen(slot) ? blocks_held(p, slot) : 0; };
  const int64_t count =
      running_total(p.slots, held, [&](int64_t slot, int64_t before, int64_t own) {
        for (int64_t i = 0; i < own; ++i) {
          const Integer entry = p.block_tables(slot, p.encoder_block_lens[slot] + i);
          p.free_list[height + before + i] = entry;
          entry = -1;
        }
        if (own > 0) then(slot);
      });
  if (threadIdx.x == 0) p.free_list_len[0] = height + count;
  __syncthreads();
}

template <typename Params, typename Finished>
__device__ void release_finished(const Params& p, Finished has_finished) {
  release_blocks(p, has_finished, [&](int64_t slot) {
    p.encoder_block_lens[slot] = 0;
    p.used_list_len[slot] = 0;
  });
}

// The first slot of the greatest `claim`, which is below 2^31.
template <typename Params, typename Claim>
__device__ int64_t first_of_most(const Params& p, Claim claim) {
  const auto key = [&](int64_t slot) { return int64_t(claim(slot)) << 32 | (p.slots - 1 - slot); };
  return p.slots - 1 - uint32_t(maximum(p.slots, key));
}

// There must be enough.
template <typename Params, typename Needs>
__device__ void give_blocks(const Params& p, Needs needs_block) {
  const int64_t height = p.free_list_len[0];
  const int64_t count =
      running_total(p.slots, needs_block, [&](int64_t slot, int64_t before, bool gets) {
        if (!gets) return;
        p.block_tables(slot, block_ahead(p, slot)) = p.free_list[height - 1 - before];
        p.used_list_len[slot] += 1;
      });
  if (threadIdx.x == 0) p.free_list_len[0] = height - count;
  __syncthreads();
}
