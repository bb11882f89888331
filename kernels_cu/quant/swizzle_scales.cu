// Copies scales from one layout to another, a thread to a scale. Each counts as a block of one.
//
// Constants: Scale (element type), FROM_LAYOUT, TO_LAYOUT, and those of the included files.

#include "common/ptx/sync.cuh"
#include "quant/blocks.cuh"

struct Params {
  PerBlock<const Scale> source;
  PerBlock<Scale> target;
  Blocks blocks;
  TileGrid grid;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    swizzle_scales(const __grid_constant__ Params p) {
  const Place place = p.grid.locate();
  const Block block = p.blocks.locate(place.index, place.columns[0]);
  release_next_kernel();
  wait_for_prior_kernel();
  if (!place.columns.has(0)) return;
  store(p.target.at<TO_LAYOUT>(block), load<1>(p.source.at<FROM_LAYOUT>(block)));
}
