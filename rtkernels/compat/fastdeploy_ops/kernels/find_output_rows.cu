// The packed row that each row of logits comes from, or -1 for an idle slot's. A prefill has one,
// its last. Without `output_padding_offset`, so has every slot.

#include "tensors.cuh"

struct Params {
  const Ints<PER_SLOT> cum_offsets;
  const Ints<PER_SLOT> seq_len_this_time;
  const Ints<PER_SLOT> seq_lens_decoder;
  const Ints<PER_SLOT> seq_lens_encoder;
  const Ints<OPTIONAL> output_padding_offset;
  Ints<> rows;
  Positive max_input_length;
  int slots;
};

extern "C" __global__ void find_output_rows(const __grid_constant__ Params p) {
  for (int64_t output : in_grid(p.rows.all.rows)) {
    const int64_t padded = p.output_padding_offset.is_given()
                               ? output + p.output_padding_offset[output]
                               : output * p.max_input_length;
    const int64_t slot = padded / p.max_input_length;
    const int64_t prompt = p.seq_lens_encoder[slot];
    const bool is_idle =
        p.seq_len_this_time[slot] <= 0 || (prompt == 0 && p.seq_lens_decoder[slot] == 0);
    p.rows[output] = is_idle ? -1 : padded - p.cum_offsets[slot] + greater(prompt - 1, 0);
  }
}
