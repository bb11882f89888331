// The tiles of each slot's prefill queries, cache writes and decode queries, and the step's totals.
// One block.

#include "totals.cuh"

struct Params {
  const Ints<PER_SLOT> seq_lens_encoder;
  const Ints<PER_SLOT> seq_lens_decoder;
  const Ints<PER_SLOT> seq_lens_this_time;
  Ints<PER_SLOT> tiles;
  Ints<> totals;  // of the three kinds of tile, then `max_len_kv` and `set_max_lengths`
  Positive encoder_block_shape_q;
  Positive decoder_block_shape_q;
  Positive group_size;
  Positive block_size;
  int slots;
};

extern "C" __global__ void measure_step(const __grid_constant__ Params p) {
  const auto prompt = [&](int64_t slot) -> int64_t { return p.seq_lens_encoder[slot]; };
  const auto cached = [&](int64_t slot) -> int64_t { return p.seq_lens_decoder[slot]; };
  const auto tokens = [&](int64_t slot) -> int64_t { return p.seq_lens_this_time[slot]; };
  const auto keys = [&](int64_t slot) { return cached(slot) + tokens(slot); };
  const auto count_tiles = [&](int kind, int size, auto rows) {
    return total(p.slots, [&](int64_t slot) {
      const int64_t count = ceil_div(rows(slot), size);
      p.tiles(slot, kind) = count;
      return count;
    });
  };
  const int64_t totals[] = {
      count_tiles(0, p.encoder_block_shape_q, [&](int64_t s) { return prompt(s) * p.group_size; }),
      count_tiles(
          1, p.block_size,
          [&](int64_t s) { return prompt(s) == 0 ? 0 : prompt(s) + cached(s) % p.block_size; }),
      count_tiles(2, p.decoder_block_shape_q,
                  [&](int64_t s) { return prompt(s) > 0 ? 0 : tokens(s) * p.group_size; }),
      maximum(p.slots, [&](int64_t s) { return cached(s) == 0 ? 0 : keys(s); }),
      maximum(p.slots, tokens),
      maximum(p.slots, prompt),
      maximum(p.slots, cached),
      maximum(p.slots, [&](int64_t s) { return tokens(s) > 0 ? keys(s) : 0; }),
      maximum(p.slots, [&](int64_t s) { return tokens(s) > 0 && prompt(s) <= 0 ? cached(s) : 0; }),
  };
  if (threadIdx.x > 0) return;
  int i = 0;
  for (int64_t value : totals) p.totals[i++] = value;
}
