// A grouped GEMM on linear/core.cuh, a tile per block.
//
// If IS_SORTED, the rows come from a list of tiles. If not, each choice is a tile of one row, and
// the product is one of matrices with vectors: for few tokens, that saves sorting them.
// With GATHERS, x has a row per token; the result always has a row per choice.
//
// Constants: those of linear/core.cuh and moe/choices.cuh, IS_SORTED, GATHERS.

#include "common/ptx/sync.cuh"
#include "linear/core.cuh"
#include "linear/groups.cuh"
#include "moe/choices.cuh"

struct Params {
  Problem problem;
  Groups groups;
  Choices experts;
  int row_tiles;
  // Blocks go down bands of row tiles, so that those of one group share its matrix in L2.
  IndexDivisor band_height;
  IndexDivisor band_blocks;
};

struct GroupTile : Tile {
  const Params& p;

  __device__ int weight_batch() const { return matrix; }
  __device__ int x_row(int token) const {
    if (!GATHERS) return out_row(token);
    return IS_SORTED ? p.groups.source(out_row(token)) : p.experts.token(first_token);
  }
};

__device__ RowTile find_rows(const Params& p, int index) {
  if (index >= p.row_tiles) return {};
  if (IS_SORTED) return p.groups.tile(index);
  const int expert = p.experts[index];
  return {expert, 0, index, expert >= 0};
}

__device__ GroupTile locate_tile(const Params& p) {
  const int band = p.band_blocks.quotient(blockIdx.x), block = p.band_blocks.remainder(blockIdx.x);
  const RowTile rows = find_rows(p, band * p.band_height.value + p.band_height.remainder(block));
  Tile tile;
  tile.batch = rows.batch;
  tile.first_token = rows.first_token;
  tile.tokens = rows.tokens;
  tile.first_output = p.band_height.quotient(block) * BLOCK_OUTPUTS;
  tile.first_step = 0;
  tile.end_step = ceil_div(p.problem.depth, STEP_DEPTH);
  tile.matrix = p.problem.layer.first_matrix() + rows.weight_batch;
  return {tile, p};
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    grouped_linear(const __grid_constant__ Params p) {
  wait_for_prior_kernel();
  const GroupTile tile = locate_tile(p);
  if (tile.tokens == 0) return;

  WeightLoader weights = weight_loader(p.problem, tile);
  multiply_tile(p.problem, tile, weights);
  store_results(p.problem, tile);
}
