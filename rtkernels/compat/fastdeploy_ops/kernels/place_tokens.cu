// All that rope, a cache write and attention need to know of a step's tokens, a warp to a token. A
// token that takes no part gets -1s, and its slot no keys.

#include "tensors.cuh"

struct Params {
  const Ints<> cu_seqlens_q;
  const Ints<PER_SLOT | OPTIONAL> cached;  // None for no tokens
  const Ints<PER_SLOT> needed;             // a slot takes part if this is positive
  const Ints<PER_SLOT | OPTIONAL> barred;  // and this is not
  const Ints<PER_SLOT> block_tables;
  const Ints<OPTIONAL> cu_seqlens_k;
  const Reals<OPTIONAL> rotary_embs;  // for each table, `table_len` rows of cos and then of sin
  Ints<PER_SLOT> seq_lens;
  Ints<> cache_slots;
  Ints<OPTIONAL> key_rows;    // among the keys that `cu_seqlens_k` packs
  Ints<OPTIONAL> angle_rows;  // in `cos_sin`
  Reals<OPTIONAL> cos_sin;
  Positive block_size;
  int table_len;
  bool has_table_per_slot;
  int slots;
};

__device__ bool takes_part(const Params& p, int64_t slot) {
  return slot < p.slots && p.needed[slot] > 0 && p.barred[slot] <= 0;
}

// `slots` for a token that none has.
__device__ int slot_of(const Params& p, int64_t token) {
  int low = 0, high = p.slots;
  while (low < high) {
    const int middle = (low + high) / 2;
    p.cu_seqlens_q[middle + 1] <= token ? low = middle + 1 : high = middle;
  }
  return low;
}

extern "C" __global__ void place_tokens(const __grid_constant__ Params p) {
  for (int64_t slot : in_grid(p.slots)) {
    const int64_t tokens = p.cu_seqlens_q[slot + 1] - p.cu_seqlens_q[slot];
    p.seq_lens[slot] = takes_part(p, slot) ? greater(p.cached[slot], 0) + tokens : 0;
  }
  for (int64_t thread : in_grid(p.cache_slots.all.rows * WARP_SIZE)) {
    const int64_t token = thread / WARP_SIZE, lane = thread % WARP_SIZE, slot = slot_of(p, token);
    const int64_t position = greater(p.cached[slot], 0) + token - p.cu_seqlens_q[slot];
    const bool is_placed = takes_part(p, slot) && position >= 0;
    const bool is_rotated = is_placed && position < p.table_len;
    if (lane == 0) {
      const int64_t block = is_placed ? int64_t(p.block_tables(slot, position / p.block_size)) : -1;
      p.cache_slots[token] = block < 0 ? -1 : block * p.block_size + position % p.block_size;
      p.key_rows[token] = is_placed ? p.cu_seqlens_k[slot] + position : -1;
      p.angle_rows[token] = is_rotated ? token : -1;
    }
    const int64_t row = (p.has_table_per_slot ? slot * 2 * p.table_len : 0) + position;
    const int64_t pairs = p.cos_sin.all.columns / 2;
    for (int64_t pair = lane; is_rotated && pair < pairs; pair += WARP_SIZE) {
      p.cos_sin(token, pair) = p.rotary_embs(row, pair);
      p.cos_sin(token, pairs + pair) = p.rotary_embs(row + p.table_len, pair);
    }
  }
}
