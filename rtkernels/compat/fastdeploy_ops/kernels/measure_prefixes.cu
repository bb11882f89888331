// Where each running slot's keys start, cached ones included, and how many blocks those fill. One
// block.

#include "totals.cuh"

struct Params {
  const Ints<PER_SLOT> seq_lens_decoder;
  const Ints<PER_SLOT> seq_lens_this_time;
  Ints<PER_SLOT> tiles;
  Ints<> cu_seqlens_k;
  Ints<> totals;  // of tiles and of keys
  Positive block_size;
  int slots;
};

extern "C" __global__ void measure_prefixes(const __grid_constant__ Params p) {
  const auto cached = [&](int64_t slot) {
    return p.seq_lens_this_time[slot] > 0 ? int64_t(p.seq_lens_decoder[slot]) : 0;
  };
  const int64_t tiles = total(p.slots, [&](int64_t slot) {
    const int64_t count = ceil_div(cached(slot), p.block_size);
    p.tiles[slot] = count;
    return count;
  });
  const int64_t keys = running_total(
      p.slots, [&](int64_t slot) { return cached(slot) + p.seq_lens_this_time[slot]; },
      [&](int64_t slot, int64_t before, int64_t) { p.cu_seqlens_k[slot] = before; });
  if (threadIdx.x > 0) return;
  p.cu_seqlens_k[p.slots] = keys;
  p.totals[0] = tiles;
  p.totals[1] = keys;
}
