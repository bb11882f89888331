// y = x / sqrt(mean(x^2) + eps) * (weight + weight_offset), along each row.
// With ADD_RESIDUAL, x stands for residual + x, rounded to T, which also replaces the residual.
//
// ROW_THREADS threads share a row: part of a warp for narrow rows, else the block. They hold one
// tile of it in registers, so a row of up to TILE elements is read once and memory bounds the
// speed. Of a wider row, all tiles but the last are read a second time.
//
// Constants: T, Weight (element types), HAS_WEIGHT, ADD_RESIDUAL, HAS_MANY_TILES, ROW_THREADS,
// VECTOR (elements per load), THREAD_VECTORS (loads per thread and tile).

#include "common/ptx/sync.cuh"
#include "common/reduce.cuh"
#include "common/row_grid.cuh"
#include "common/vector.cuh"

constexpr int BLOCK_ROWS = THREADS / ROW_THREADS;
constexpr int TILE = ROW_THREADS * THREAD_VECTORS * VECTOR;
static_assert(ROW_THREADS <= WARP_SIZE || BLOCK_ROWS == 1);

struct Params {
  Rows<const T> x;
  Rows<T> residual;
  Rows<T> y;
  const Weight* weight;
  RowGrid rows;
  int width;
  float eps;
  float weight_offset;
};

struct Shared {
  float warp_sums[THREADS / WARP_SIZE];
};

// One thread's part of the tile that begins at column `start`, in rows that end at `end`.
struct Columns {
  int start;
  int end;

  __device__ int operator[](int v) const {
    return start + (v * ROW_THREADS + threadIdx.x % ROW_THREADS) * VECTOR;
  }
  __device__ bool has(int v) const { return (*this)[v] < end; }
};

template <typename Element>
struct Tile {
  Vector<Element, VECTOR> vectors[THREAD_VECTORS];
};

// Columns past the end read as zero.
template <typename Element>
__device__ Tile<Element> load_tile(const Element* row, Columns columns) {
  Tile<Element> tile = {};
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    if (columns.has(v)) tile.vectors[v] = load<VECTOR>(row + columns[v]);
  }
  return tile;
}

__device__ Tile<T> add_into_residual(const Tile<T>& x, T* residual, Columns columns) {
  Tile<T> sums = load_tile(residual, columns);
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    auto values = to_floats(sums.vectors[v]);
    const auto addends = to_floats(x.vectors[v]);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) values[i] += addends[i];
    sums.vectors[v] = from_floats<T>(values);
    if (columns.has(v)) store(residual + columns[v], sums.vectors[v]);
  }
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

__device__ void store_normalized(T* y, Columns columns, const Tile<T>& x, float inverse_rms,
                                 const Tile<Weight>& weight, float weight_offset) {
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    auto values = to_floats(x.vectors[v]);
    const auto weights = to_floats(weight.vectors[v]);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      values[i] *= inverse_rms;
      if (HAS_WEIGHT) values[i] *= weights[i] + weight_offset;
    }
    if (columns.has(v)) store(y + columns[v], from_floats<T>(values));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) rmsnorm(const __grid_constant__ Params p) {
  const uint32_t row = blockIdx.x * BLOCK_ROWS + threadIdx.x / ROW_THREADS;
  const RowIndex index = p.rows.locate(row);
  const T* x = index.in(p.x);
  T* residual = index.in(p.residual);
  T* y = index.in(p.y);
  // Threads past the last row get no columns, but stay for the reduction's shuffles.
  const int end = row < p.rows.num_rows ? p.width : 0;
  release_next_kernel();
  wait_for_prior_kernel();

  Columns columns = {0, end};
  Tile<T> tile;
  Tile<Weight> weight = {};
  float sum = 0.0f;
  for (;; columns.start += TILE) {
    tile = load_tile(x, columns);
    if (HAS_WEIGHT) weight = load_tile(p.weight, columns);  // early, to wait for both at once
    if (ADD_RESIDUAL) tile = add_into_residual(tile, residual, columns);
    sum += sum_of_squares(tile);
    if (!HAS_MANY_TILES || columns.start + TILE >= p.width) break;
  }
  sum = reduce_row<ROW_THREADS>(sum, Sum{}, shared_memory<Shared>().warp_sums);
  const float inverse_rms = rsqrtf(__fdividef(sum, p.width) + p.eps);

  store_normalized(y, columns, tile, inverse_rms, weight, p.weight_offset);
  while (HAS_MANY_TILES && columns.start > 0) {
    columns.start -= TILE;
    tile = load_tile<T>(ADD_RESIDUAL ? residual : x, columns);
    if (HAS_WEIGHT) weight = load_tile(p.weight, columns);
    store_normalized(y, columns, tile, inverse_rms, weight, p.weight_offset);
  }
}
