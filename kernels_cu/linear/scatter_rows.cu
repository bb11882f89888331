// destination[rows[i]] = x[i], unless that is out of range. Memory bounds the speed.
//
// Constants: T (element type), and those of row_tile.cuh.

#include "common/ptx/sync.cuh"
#include "common/row_tile.cuh"

struct Params {
  Rows<const T> x;
  Integers rows;
  Rows<T> destination;
  int64_t num_targets;
  TileGrid grid;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    scatter_rows(const __grid_constant__ Params p) {
  const Place place = p.grid.locate();
  release_next_kernel();
  wait_for_prior_kernel();
  if (place.columns.end == 0) return;

  const int64_t target = p.rows[place.index.outer];
  if (target < 0 || target >= p.num_targets) return;
  store_tile(p.destination.row(target), place.columns,
             load_tile(place.index.in(p.x), place.columns));
}
