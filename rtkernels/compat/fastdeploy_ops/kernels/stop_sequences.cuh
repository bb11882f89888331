// Matches the stop sequences that a batch shares.
#pragma once

#include "tensors.cuh"

// Whether one of them ends the `count` tokens of which `earlier(1)` is the last.
template <typename Params, typename Earlier>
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
