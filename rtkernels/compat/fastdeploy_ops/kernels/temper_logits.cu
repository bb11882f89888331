// Divides each row of logits by its slot's temperature, and then bans the bad tokens. A block takes
// `chunk` logits of one row. Memory bounds the speed.

#include "tensors.cuh"

struct Params {
  Reals<> logits;
  const Reals<PER_SLOT> temperatures;
  const Ints<> bad_tokens;
  const Ints<> output_padding_offset;
  int chunk;
  Positive max_seq_len;
  int slots;
};

extern "C" __global__ void temper_logits(const __grid_constant__ Params p) {
  const int64_t chunks = ceil_div(p.logits.all.columns, p.chunk);
  const int64_t row = blockIdx.x / chunks, first = blockIdx.x % chunks * p.chunk;
  const int64_t slot = (row + p.output_padding_offset[row]) / p.max_seq_len;
  if (slot < 0 || slot >= p.slots) return;

  const float temperature = p.temperatures[slot];
  for (int64_t i : in_block(p.chunk))
    p.logits(row, first + i) = p.logits(row, first + i) / temperature;
  __syncthreads();
  for (int64_t i : in_block(p.bad_tokens.all.rows)) {
    const int64_t token = p.bad_tokens[i];
    if (token >= first && token < first + p.chunk) p.logits(row, token) = -1e10f;
  }
}
