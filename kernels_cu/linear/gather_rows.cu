// y[i] = x[rows[i]], or zeros where that is out of range. Memory bounds the speed.
//
// Constants: T (element type), and those of row_tile.cuh.

#include "common/ptx/sync.cuh"
#include "common/row_tile.cuh"

struct Params {
  Rows<const T> x;
  Integers rows;
  Rows<T> y;
  int64_t num_sources;
  TileGrid grid;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    gather_rows(const __grid_constant__ Params p) {
  Place place = p.grid.locate();
  release_next_kernel();
  wait_for_prior_kernel();
  if (place.columns.end == 0) return;

  const int64_t source = p.rows[place.index.outer];
  place.is_padding = source < 0 || source >= p.num_sources;
  store_tile(place.index.in(p.y), place.columns, load_tile(p.x.row(source), place.to_read()));
}
