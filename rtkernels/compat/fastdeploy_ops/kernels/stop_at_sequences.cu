// Stops each slot at its first new token that follows a stop sequence, and makes that token the
// first end token. The new tokens are those accepted, or without `accept_num` the one sampled.

#include "tensors.cuh"

struct Params {
  Ints<PER_SLOT> tokens;
  Ints<PER_SLOT | OPTIONAL> accept_num;
  Ints<PER_SLOT> stop_flags;
  const Ints<PER_SLOT> pre_ids;
  const Ints<PER_SLOT> step_idx;
  const Ints<PER_SLOT | OPTIONAL> seq_lens;
  const Ints<> stop_seqs;  // which the batch shares
  const Ints<> stop_seqs_len;
  const Ints<> end_ids;
  int slots;
};

// Whether a sequence ends the `count` tokens of which `earlier(1)` is the last.
template <typename Earlier>
__device__ bool ends_with_a_stop(const Params& p, int64_t count, Earlier earlier) {
  for (int64_t stop = 0; stop < p.stop_seqs.all.rows; ++stop) {
    const int64_t length = p.stop_seqs_len[stop];
    if (length <= 0 || length > lesser(count, p.stop_seqs.all.columns)) continue;
    int64_t back = 1;
    while (back <= length && earlier(back) == p.stop_seqs(stop, length - back)) ++back;
    if (back > length) return true;
  }
  return false;
}

// A slot that had stopped gives the end token once, and -1 when it no longer runs.
__device__ void stop_sampled(const Params& p, int64_t slot) {
  const int64_t end = p.end_ids[0], step = p.step_idx[slot];
  const auto earlier = [&](int64_t back) { return p.pre_ids(slot, step - back); };
  if (p.stop_flags[slot]) {
    p.tokens[slot] = p.seq_lens[slot] == 0 ? -1 : end;
  } else if (p.tokens[slot] == end || ends_with_a_stop(p, step, earlier)) {
    p.tokens[slot] = end;
    p.stop_flags[slot] = true;
  }
}

// Entry 0 of the history is the prompt's, and is no part of a match.
__device__ void stop_accepted(const Params& p, int64_t slot) {
  const int64_t count = lesser(p.accept_num[slot], p.tokens.all.columns);
  const int64_t recorded = p.step_idx[slot] - count;
  for (int64_t i = 0; i < count && !p.stop_flags[slot]; ++i) {
    const auto earlier = [&](int64_t back) {
      return back <= i ? p.tokens(slot, i - back) : p.pre_ids(slot, recorded + 1 + i - back);
    };
    if (!ends_with_a_stop(p, recorded + i, earlier)) continue;
    p.tokens(slot, i) = p.end_ids[0];
    p.accept_num[slot] = i + 1;
    p.stop_flags[slot] = true;
  }
}

extern "C" __global__ void stop_at_sequences(const __grid_constant__ Params p) {
  bool has_stops = false;
  for (int64_t stop = 0; stop < p.stop_seqs.all.rows; ++stop)
    has_stops |= p.stop_seqs_len[stop] > 0;
  if (!has_stops) return;
  for (int64_t slot : in_grid(p.slots)) {
    p.accept_num.is_given() ? stop_accepted(p, slot) : stop_sampled(p, slot);
  }
}
