// The largest value and the mass of every chunk of every row.
//
// This is the one full read of the logits, spread over all SMs whatever the batch size, and memory
// bounds its speed.
//
// Constants: those of share.cuh.

#include "common/ptx/sync.cuh"
#include "common/reduce.cuh"
#include "sampling/share.cuh"

struct Params {
  Distributions distributions;
  ChunkSummary* summaries;  // [results, chunks]
};

__device__ ChunkSummary summarize(const LaneValues& values, Temperature temperature) {
  const float top = reduce_lanes(cleaned(largest(values)), Max{});
  if (temperature.is_greedy() || top < LEAST_VALUE) return {top, 0.0f};
  const float mass = temperature.mass(values, top, [](float) { return true; });
  return {top, reduce_lanes(mass, Sum{})};
}

extern "C" __global__ void __launch_bounds__(THREADS)
    summarize_chunks(const __grid_constant__ Params p) {
  const int num_chunks = p.distributions.num_chunks();
  const auto [result, first] = share_of_warp(blockIdx.x, num_chunks);
  ChunkSummary* summaries = p.summaries + int64_t(result) * num_chunks;
  release_next_kernel();
  wait_for_prior_kernel();

  const TokenRow row = p.distributions.row(result);
  const Temperature temperature = {p.distributions.temperature[result]};
  LoadedChunk chunks[WARP_CHUNKS];
#pragma unroll
  for (int c = 0; c < WARP_CHUNKS; ++c) chunks[c] = row.load_chunk(first + c);
#pragma unroll
  for (int c = 0; c < WARP_CHUNKS; ++c) {
    const ChunkSummary summary = summarize(chunks[c].values(), temperature);
    if (threadIdx.x % WARP_SIZE == 0 && first + c < num_chunks) {
      store_word(summaries + first + c, summary);
    }
  }
}
