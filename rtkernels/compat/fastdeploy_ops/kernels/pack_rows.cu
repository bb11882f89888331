// Packs the first `seq_len` entries of each slot's row, a block to a slot. `cum_offsets` is the
// running sum of the padding that is left out.

#include "tensors.cuh"

struct Params {
  const Ints<PER_SLOT> seq_len;
  const Ints<PER_SLOT> cum_offsets;
  const Ints<PER_SLOT | OPTIONAL> input_ids;
  const Ints<PER_SLOT | OPTIONAL> draft_tokens;  // if given, the rows of the slots that decode
  const Ints<PER_SLOT | OPTIONAL> seq_lens_encoder;
  Ints<OPTIONAL> tokens;
  Ints<OPTIONAL> token_slots;
  Ints<OPTIONAL> token_offsets;
  Ints<PER_SLOT> slot_offsets;
  Ints<OPTIONAL> cu_seqlens_q;
  Ints<OPTIONAL> cu_seqlens_k;
  int max_len;
  int slots;
};

extern "C" __global__ void pack_rows(const __grid_constant__ Params p) {
  const int64_t slot = blockIdx.x;
  const int64_t offset = slot == 0 ? 0 : int64_t(p.cum_offsets[slot - 1]);
  const int64_t start = slot * p.max_len - offset;
  const bool has_drafts = p.draft_tokens.is_given() && p.seq_lens_encoder[slot] <= 0;
  for (int64_t i : in_block(lesser(p.seq_len[slot], p.max_len))) {
    p.tokens[start + i] = has_drafts ? p.draft_tokens(slot, i) : p.input_ids(slot, i);
    p.token_slots[start + i] = slot;
    p.token_offsets[start + i] = offset;
  }
  if (threadIdx.x > 0) return;
  const int64_t end = (slot + 1) * p.max_len - p.cum_offsets[slot];
  p.slot_offsets[slot] = offset;
  p.cu_seqlens_q[slot + 1] = end;
  p.cu_seqlens_k[slot + 1] = end;
}
