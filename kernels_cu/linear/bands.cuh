// Which tile a block takes, in a grid of (tiles, splits of the depth, batch).
#pragma once

#include "linear/tiling.cuh"

// Tiles go down bands of this many token tiles, so those that run together share operands in L2.
constexpr uint32_t BAND_TILES = 16;

__device__ inline Tile tile_in_bands(const Problem& problem, int split_steps) {
  const uint32_t token_tiles = ceil_div(problem.tokens, BLOCK_TOKENS);
  uint32_t token_tile = 0, output_tile = blockIdx.x;
  if (token_tiles > 1) {
    const uint32_t band_blocks = BAND_TILES * ceil_div(problem.outputs, BLOCK_OUTPUTS);
    const uint32_t band_start = blockIdx.x / band_blocks * BAND_TILES;
    const uint32_t band_tiles = min(BAND_TILES, token_tiles - band_start);
    token_tile = band_start + blockIdx.x % band_blocks % band_tiles;
    output_tile = blockIdx.x % band_blocks / band_tiles;
  }
  Tile tile;
  tile.batch = blockIdx.z;
  tile.first_token = token_tile * BLOCK_TOKENS;
  tile.tokens = min(BLOCK_TOKENS, problem.tokens - tile.first_token);
  tile.first_output = output_tile * BLOCK_OUTPUTS;
  tile.first_step = blockIdx.y * split_steps;
  tile.end_step = min(tile.first_step + split_steps, ceil_div(problem.depth, STEP_DEPTH));
  tile.matrix = problem.layer.first_matrix();
  return tile;
}
