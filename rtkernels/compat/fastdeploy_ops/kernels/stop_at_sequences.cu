// Stops the slots whose history, before `step_idx`, ends with a stop sequence. Their sampled token
// becomes the first end token.

#include "stop_sequences.cuh"

struct Params {
  Ints<PER_SLOT> topk_ids;
  Ints<PER_SLOT> stop_flags;
  const Ints<PER_SLOT> pre_ids;
  const Ints<PER_SLOT> step_idx;
  const Ints<PER_SLOT> seq_lens;
  const Ints<> stop_seqs;
  const Ints<> stop_seqs_len;
  const Ints<> end_ids;
  int slots;
};

extern "C" __global__ void stop_at_sequences(const __grid_constant__ Params p) {
  bool has_stops = false;
  for (int64_t stop = 0; stop < p.stop_seqs.all.rows; ++stop)
    has_stops |= p.stop_seqs_len[stop] > 0;
  if (!has_stops) return;

  const int64_t end = p.end_ids[0];
  for (int64_t slot : in_grid(p.slots)) {
    const int64_t step = p.step_idx[slot];
    const auto earlier = [&](int64_t back) { return p.pre_ids(slot, step - back); };
    if (p.stop_flags[slot]) {
      p.topk_ids[slot] = p.seq_lens[slot] == 0 ? -1 : end;
    } else if (p.topk_ids[slot] == end || ends_with_a_stop(p, step, earlier)) {
      p.topk_ids[slot] = end;
      p.stop_flags[slot] = true;
    }
  }
}
