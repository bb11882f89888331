// sum = x * x_scale + y * y_scale. A block takes one tile of its rows; memory bounds the speed.
//
// Constants: T (element type), and those of common/row_tile.cuh.

#include "common/ptx/sync.cuh"
#include "common/row_tile.cuh"

struct Params {
  Rows<const T> x;
  Rows<const T> y;
  Rows<T> sum;
  TileGrid grid;
  Floats x_scale;
  Floats y_scale;
};

extern "C" __global__ void __launch_bounds__(THREADS) scaled_add(const __grid_constant__ Params p) {
  const Place place = p.grid.locate();
  release_next_kernel();
  wait_for_prior_kernel();

  const Tile<T> x = load_tile(place.index.in(p.x), place.columns);
  const Tile<T> y = load_tile(place.index.in(p.y), place.columns);
  const float x_scale = p.x_scale[0], y_scale = p.y_scale[0];
  const auto add = [=](float x, float y) { return fmaf(x, x_scale, y * y_scale); };
  store_tile(place.index.in(p.sum), place.columns, combine_tiles(x, y, add));
}
