// Cuts five things of each slot into tiles: its prefill's queries, its cache writes, its decode's
// queries, its cached keys, and one by one all its keys. Also finds the step's maxima. One block.

#include "totals.cuh"

struct Params {
  const Ints<PER_SLOT | OPTIONAL> seq_lens_encoder;
  const Ints<PER_SLOT> seq_lens_decoder;
  const Ints<PER_SLOT> seq_lens_this_time;
  Ints<> tiles;   // `[5, slots]`
  Ints<> starts;  // `[5, slots + 1]`
  Ints<> totals;  // of each kind of tile, then `max_len_kv` and `set_max_lengths`
  Positive encoder_block_shape_q;
  Positive decoder_block_shape_q;
  Positive group_size;
  Positive block_size;
  int slots;
};

extern "C" __global__ void measure_step(const __grid_constant__ Params p) {
  const auto prompt = [&](int64_t slot) { return greater(p.seq_lens_encoder[slot], 0); };
  const auto cached = [&](int64_t slot) -> int64_t { return p.seq_lens_decoder[slot]; };
  const auto tokens = [&](int64_t slot) -> int64_t { return p.seq_lens_this_time[slot]; };
  const auto prefix = [&](int64_t slot) { return tokens(slot) > 0 ? cached(slot) : 0; };
  const auto keys = [&](int64_t slot) { return prefix(slot) + tokens(slot); };
  const auto cut = [&](int kind, int size, auto rows) {
    return running_total(
        p.slots, [&](int64_t slot) { return ceil_div(rows(slot), size); },
        [&](int64_t slot, int64_t before, int64_t own) {
          p.tiles(kind, slot) = own;
          p.starts(kind, slot + 1) = before + own;
        });
  };
  const int64_t totals[] = {
      cut(0, p.encoder_block_shape_q, [&](int64_t s) { return prompt(s) * p.group_size; }),
      cut(1, p.block_size,
          [&](int64_t s) { return prompt(s) == 0 ? 0 : prompt(s) + cached(s) % p.block_size; }),
      cut(2, p.decoder_block_shape_q,
          [&](int64_t s) { return prompt(s) > 0 ? 0 : tokens(s) * p.group_size; }),
      cut(3, p.block_size, prefix),
      cut(4, 1, keys),
      maximum(p.slots, [&](int64_t s) { return cached(s) == 0 ? 0 : cached(s) + tokens(s); }),
      maximum(p.slots, tokens),
      maximum(p.slots, prompt),
      maximum(p.slots, cached),
      maximum(p.slots, keys),
      maximum(p.slots, [&](int64_t s) { return prompt(s) == 0 ? prefix(s) : 0; }),
  };
  if (threadIdx.x > 0) return;
  int i = 0;
  for (int64_t value : totals) p.totals[i++] = value;
}
