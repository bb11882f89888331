// The largest value and the mass of every chunk of every row.
//
// This is the one full read of the logits, spread over all SMs whatever the batch size, and memory
// bounds its speed.
//
// Constants: those of share.cuh.

#include "common/ptx/sync.cuh"
#include "sampling/share.cuh"
#include "sampling/summarize.cuh"

struct Params {
  Distributions distributions;
  ChunkSummary* summaries;  // [results, chunks]
};

extern "C" __global__ void __launch_bounds__(THREADS)
    summarize_chunks(const __grid_constant__ Params p) {
  const int num_chunks = p.distributions.num_chunks();
  const auto [result, first] = share_of_warp(blockIdx.x, num_chunks);
  ChunkSummary* summaries = p.summaries + int64_t(result) * num_chunks;
  release_next_kernel();
  wait_for_prior_kernel();

  const TokenRow row = p.distributions.row(result);
  const Temperature temperature = {p.distributions.temperature[result]};
  summarize_chunks_from(first, row, temperature, [&](int chunk, ChunkSummary summary) {
    if (chunk < num_chunks) store_word(summaries + chunk, summary);
  });
}
