// Cuts each slot's accepted tokens at the first that follows a stop sequence, which becomes the
// first end token. Entry 0 of the history is the prompt's, and is no part of a match.

#include "stop_sequences.cuh"

struct Params {
  Ints<PER_SLOT> accept_tokens;
  Ints<PER_SLOT> accept_num;
  Ints<PER_SLOT> stop_flags;
  const Ints<PER_SLOT> pre_ids;
  const Ints<PER_SLOT> step_idx;
  const Ints<> stop_seqs;
  const Ints<> stop_seqs_len;
  const Ints<> end_ids;
  int slots;
};

extern "C" __global__ void stop_accepted(const __grid_constant__ Params p) {
  for (int64_t slot : in_grid(p.slots)) {
    const int64_t count = lesser(p.accept_num[slot], p.accept_tokens.all.columns);
    const int64_t recorded = p.step_idx[slot] - count;
    for (int64_t i = 0; i < count && !p.stop_flags[slot]; ++i) {
      const auto earlier = [&](int64_t back) {
        return back <= i ? p.accept_tokens(slot, i - back)
                         : p.pre_ids(slot, recorded + 1 + i - back);
      };
      if (!ends_with_a_stop(p, recorded + i, earlier)) continue;
      p.accept_tokens(slot, i) = p.end_ids[0];
      p.accept_num[slot] = i + 1;
      p.stop_flags[slot] = true;
    }
  }
}
