// Writes the probability, or the logit over the temperature, of each token that a row's cut leaves,
// and 0 or -inf for the others. Memory bounds the speed.
//
// Constants: WRITES_PROBS, and those of share.cuh.

#include "common/ptx/sync.cuh"
#include "sampling/row_cut.cuh"
#include "sampling/share.cuh"

struct Params {
  Distributions distributions;
  const RowCut* cuts;  // [rows]
  Rows<float> out;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    write_filtered(const __grid_constant__ Params p) {
  // Backwards, since what was summarized last is likeliest to be in L2 still.
  const Share share = share_of_warp(gridDim.x - 1 - blockIdx.x, p.distributions.num_chunks());
  release_next_kernel();
  wait_for_prior_kernel();

  const TokenRow row = p.distributions.row(share.row);
  LoadedChunk chunks[WARP_CHUNKS];
#pragma unroll
  for (int c = 0; c < WARP_CHUNKS; ++c) chunks[c] = row.load_chunk(share.first_chunk + c);
  const RowCut cut = load_word<RowCut>(p.cuts + share.row);
  const float given = p.distributions.temperature[share.row];
  const Temperature temperature = {given > 0.0f ? given : 1.0f};
  const float scale = 1.0f / (WRITES_PROBS ? cut.mass : temperature.value);

#pragma unroll
  for (int c = 0; c < WARP_CHUNKS; ++c) {
    const LaneValues values = chunks[c].values();
    store_chunk(p.out.row(share.row), row.size, share.first_chunk + c, [&](int token, int i) {
      const bool stays = cut.only_token < 0 ? values[i] >= cut.floor : token == cut.only_token;
      if (WRITES_PROBS) return stays ? temperature.weight(values[i], cut.top) * scale : 0.0f;
      return stays ? cleaned(values[i]) * scale : -infinity();
    });
  }
}
