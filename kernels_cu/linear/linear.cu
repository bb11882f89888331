// out = epilogue(x weight^T) on the portable GEMM, a tile per block.
//
// The grid is (tiles, splits of the depth, batch). With IS_SPLIT (split-K) a block writes its bare
// sums, and finish_split.cu does the rest.
//
// Constants: those of linear/core.cuh, IS_SPLIT.

#include "common/ptx/sync.cuh"
#include "linear/bands.cuh"
#include "linear/core.cuh"

// Tiles this narrow are chosen only where one of them covers the tokens.
constexpr bool HOLDS_ALL_TOKENS = BLOCK_TOKENS <= 32;

static_assert(!(NORMALIZES && IS_SPLIT));

struct Params {
  Problem problem;
  Rows<float> partials;  // [split, batch, token, feature]
  int split_steps;
  int early_tiles;
};

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    linear(const __grid_constant__ Params p) {
  const Problem& problem = p.problem;
  if constexpr (HAS_LAYER) wait_for_prior_kernel();
  const Tile tile = tile_in_bands(problem, p.split_steps);
  WeightLoader weights = weight_loader(problem, tile);
  prefetch_weights(problem, tile, weights, p.early_tiles);
  wait_for_prior_kernel();

  multiply_tile<HOLDS_ALL_TOKENS>(problem, tile, weights);
  if constexpr (IS_SPLIT) {
    for_each_output(problem, tile, [&](int token, int output, const auto& sums) {
      float* row = p.partials.row(blockIdx.y, tile.batch, tile.out_row(token));
      sums.store_unfinished(row + output, problem.outputs);
    });
  } else {
    store_results(problem, tile);
  }
}
