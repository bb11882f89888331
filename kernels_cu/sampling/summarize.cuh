// The first read of a row: the largest value and the mass of each chunk.
//
// Constants: WARP_CHUNKS, and those of distribution.cuh.
#pragma once

#include "common/reduce.cuh"
#include "sampling/distribution.cuh"

__device__ ChunkSummary summarize(const LaneValues& values, Temperature temperature) {
  const float top = reduce_lanes(cleaned(largest(values)), Max{});
  if (temperature.is_greedy() || top < LEAST_VALUE) return {top, 0.0f};
  const float mass = temperature.mass(values, top, [](float) { return true; });
  return {top, reduce_lanes(mass, Sum{})};
}

// The warp takes WARP_CHUNKS chunks, and its first lane calls `put(chunk, its summary)` for each,
// also for those past the end of the row.
template <typename Put>
__device__ void summarize_chunks_from(int first, TokenRow row, Temperature temperature, Put put) {
  LoadedChunk chunks[WARP_CHUNKS];
#pragma unroll
  for (int c = 0; c < WARP_CHUNKS; ++c) chunks[c] = row.load_chunk(first + c);
#pragma unroll
  for (int c = 0; c < WARP_CHUNKS; ++c) {
    const ChunkSummary summary = summarize(chunks[c].values(), temperature);
    if (threadIdx.x % WARP_SIZE == 0) put(first + c, summary);
  }
}
