// y = x / sqrt(mean(x^2) + eps) * (weight + weight_offset), along each row.
// With ADD_RESIDUAL, x stands for residual + x, rounded to T, which also replaces the residual.
//
// ROW_THREADS threads share a row: part of a warp for narrow rows, else the block. They hold one
// tile of it in registers, so a row of up to TILE elements is read once and memory bounds the
// speed. Of a wider row, all tiles but the last are read a second time.
//
// Constants: T, Weight (element types), HAS_WEIGHT, ADD_RESIDUAL, HAS_MANY_TILES, and those of the
// included files.

#include "common/ptx/sync.cuh"
#include "common/reduce.cuh"
#include "common/row_output.cuh"
#include "norm/row_input.cuh"

struct Params {
  Input input;
  Rows<T> residual;
  const Weight* weight;
  TileGrid grid;
  float eps;
  float weight_offset;
  Output output;
};

struct Shared {
  float warp_sums[THREADS / WARP_SIZE];
};

__device__ Tile<T> add_into_residual(const Tile<T>& x, T* residual, Columns columns) {
  const Tile<T> sums = combine_tiles(load_tile(residual, columns), x, Sum{});
  store_tile(residual, columns, sums);
  return sums;
}

__device__ float sum_of_squares(const Tile<T>& tile) {
  float sum = 0.0f;
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    const auto values = to_floats(tile.vectors[v]);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) sum += values[i] * values[i];
  }
  return sum;
}

__device__ Tile<T> normalized(const Tile<T>& x, float inverse_rms, const Tile<Weight>& weight,
                              float weight_offset) {
  return combine_tiles(x, weight, [=](float value, float factor) {
    return HAS_WEIGHT ? value * inverse_rms * (factor + weight_offset) : value * inverse_rms;
  });
}

extern "C" __global__ void __launch_bounds__(THREADS) rmsnorm(const __grid_constant__ Params p) {
  Place place = p.grid.locate(blockIdx.x, 0);
  Columns& columns = place.columns;
  const T* x = place.index.in(p.input.rows);
  T* residual = place.index.in(p.residual);
  release_next_kernel();
  wait_for_prior_kernel();
  x = p.input.fetch(x, p.grid.width);

  Tile<T> tile;
  Tile<Weight> weight = {};
  float sum = 0.0f;
  for (;; columns.start += TILE) {
    tile = load_tile(x, columns);
    if (HAS_WEIGHT) weight = load_tile(p.weight, columns);  // early, to wait for both at once
    if (ADD_RESIDUAL) tile = add_into_residual(tile, residual, columns);
    sum += sum_of_squares(tile);
    if (!HAS_MANY_TILES || columns.start + TILE >= p.grid.width) break;
  }
  sum = reduce_row<ROW_THREADS>(sum, Sum{}, shared_memory<Shared>().warp_sums);
  const float inverse_rms = rsqrtf(__fdividef(sum, p.grid.width) + p.eps);

  p.output.write(place, normalized(tile, inverse_rms, weight, p.weight_offset));
  while (HAS_MANY_TILES && columns.start > 0) {
    columns.start -= TILE;
    tile = load_tile(ADD_RESIDUAL ? residual : x, columns);
    if (HAS_WEIGHT) weight = load_tile(p.weight, columns);
    p.output.write(place, normalized(tile, inverse_rms, weight, p.weight_offset));
  }
}
