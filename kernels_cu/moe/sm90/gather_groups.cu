// Copies the row of x behind each listed row, so that TMA can load a product's tiles. A warp takes
// a row, and the grid is (tiles, rows of a tile / warps). Memory bounds the speed.
//
// Constants: T (element type).

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"
#include "common/warp.cuh"
#include "linear/groups.cuh"

constexpr int VECTOR = 16 / sizeof(T), LOADS_IN_FLIGHT = 4;
constexpr int WARP_COLUMNS = WARP_SIZE * VECTOR;

struct Params {
  Rows<const T> x;  // [batch, token, column], as is y
  Rows<T> y;
  Groups groups;
  int width;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    gather_groups(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_prior_kernel();
  const RowTile tile = p.groups.tile(blockIdx.x);
  const int row = (blockIdx.y * THREADS + threadIdx.x) / WARP_SIZE;
  if (row >= tile.tokens) return;

  const T* source = p.x.row(tile.batch, p.groups.source(tile.first_token + row));
  T* copy = p.y.row(tile.batch, tile.first_token + row);
  for (int first = lane_index() * VECTOR; first < p.width;
       first += LOADS_IN_FLIGHT * WARP_COLUMNS) {
    Vector<T, VECTOR> vectors[LOADS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      vectors[i] = load<VECTOR>(source + min(first + i * WARP_COLUMNS, p.width - VECTOR));
    }
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      if (first + i * WARP_COLUMNS < p.width) store(copy + first + i * WARP_COLUMNS, vectors[i]);
    }
  }
}
