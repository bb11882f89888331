// The largest value and the mass of every chunk of every row.
//
// This is the one full read of the logits, spread over all SMs whatever the batch size, and memory
// bounds its speed. A warp takes WARP_CHUNKS adjacent chunks.
//
// Constants: WARP_CHUNKS, and those of distribution.cuh.

#include "common/ptx/sync.cuh"
#include "common/reduce.cuh"
#include "sampling/distribution.cuh"

constexpr int BLOCK_CHUNKS = THREADS / WARP_SIZE * WARP_CHUNKS;

struct Params {
  Distributions distributions;
  ChunkSummary* summaries;  // [results, chunks]
};

__device__ ChunkSummary summarize(const LaneValues& values, Temperature temperature) {
  float top = values[0];
#pragma unroll
  for (int i = 1; i < LANE_TOKENS; ++i) top = fmaxf(top, values[i]);
  top = reduce_lanes(cleaned(top), Max{});
  if (temperature.is_greedy() || top < LEAST_VALUE) return {top, 0.0f};
  const float mass = temperature.mass(values, top, [](float) { return true; });
  return {top, reduce_lanes(mass, Sum{})};
}

extern "C" __global__ void __launch_bounds__(THREADS)
    summarize_chunks(const __grid_constant__ Params p) {
  const int num_chunks = p.distributions.num_chunks();
  const uint32_t row_blocks = ceil_div(num_chunks, BLOCK_CHUNKS);
  const int result = blockIdx.x / row_blocks;
  const int first = blockIdx.x % row_blocks * BLOCK_CHUNKS + threadIdx.x / WARP_SIZE * WARP_CHUNKS;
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
