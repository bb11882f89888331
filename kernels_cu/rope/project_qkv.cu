// A QKV projection of a few tokens on the portable GEMM, whose epilogue is rope and the cache
// write.
//
// Constants: those of the included files.

#include "common/ptx/sync.cuh"
#include "linear/bands.cuh"
#include "linear/core.cuh"
#include "rope/qkv_epilogue.cuh"

struct Params {
  Problem problem;  // its `out` is null
  int split_steps;
  int early_tiles;
  Heads heads;
};

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    project_qkv(const __grid_constant__ Params p) {
  if constexpr (HAS_LAYER) wait_for_prior_kernel();
  const Paired<Tile> tile = {tile_in_bands(p.problem, p.split_steps)};
  WeightLoader weights = weight_loader(p.problem, tile);
  prefetch_weights(p.problem, tile, weights, p.early_tiles);
  wait_for_prior_kernel();

  multiply_tile<true>(p.problem, tile, weights);
  for_each_output(p.problem, tile, [&](int token, int output, const auto& sums) {
    const Destination to = Destination::of(p.heads, tile.out_row(token), output);
    finish_channels(p.problem, p.heads, to, sums.parts[0], token_factor(p.problem, tile, token));
  });
}
