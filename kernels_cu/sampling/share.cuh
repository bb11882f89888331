// Deals the chunks of all rows to the warps of a grid, WARP_CHUNKS adjacent ones to each.
//
// Constants: WARP_CHUNKS, and those of distribution.cuh.
#pragma once

#include "sampling/distribution.cuh"

constexpr int BLOCK_CHUNKS = THREADS / WARP_SIZE * WARP_CHUNKS;

struct Share {
  int row;
  int first_chunk;  // may lie past the end of the row
};

__device__ inline Share share_of_warp(uint32_t block, int num_chunks) {
  const uint32_t row_blocks = ceil_div(num_chunks, BLOCK_CHUNKS);
  return {int(block / row_blocks),
          int(block % row_blocks * BLOCK_CHUNKS + threadIdx.x / WARP_SIZE * WARP_CHUNKS)};
}

// Writes `result_of(token, its place among the lane's)` for this lane's tokens of a chunk.
template <typename Result>
__device__ void store_chunk(float* row, int size, int chunk, Result result_of) {
#pragma unroll
  for (int first = 0; first < LANE_TOKENS; first += VECTOR) {
    const int token = TokenRow::token_at(chunk, first);
    Vector<float, VECTOR> results;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) results[i] = result_of(token + i, first + i);
    if (token < size) store(row + token, results);
  }
}
