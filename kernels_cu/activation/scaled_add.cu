// sum = x * x_scale + y * y_scale. A block takes one tile of its rows; memory bounds the speed.
//
// Constants: T and Y (element types), SCALES_BY_COLUMN (either may be), and those of
// common/row_tile.cuh.

#include "common/ptx/sync.cuh"
#include "common/row_tile.cuh"

struct Params {
  Rows<const T> x;
  Rows<const Y> y;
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
  const Tile<Y> y = load_tile(place.index.in(p.y), place.columns);
  Tile<T> sum;
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    auto values = to_floats(x.vectors[v]);
    const auto others = to_floats(y.vectors[v]);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const int column = SCALES_BY_COLUMN && place.columns.has(v) ? place.columns[v] + i : 0;
      values[i] = fmaf(values[i], p.x_scale[column], others[i] * p.y_scale[column]);
    }
    sum.vectors[v] = from_floats<T>(values);
  }
  store_tile(place.index.in(p.sum), place.columns, sum);
}
