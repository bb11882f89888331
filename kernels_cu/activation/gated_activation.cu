// y = activation(gate) * up, where each row of x is [gate | up].
//
// A block takes one tile of its rows, so that even a single row spreads over many SMs. Memory
// bounds the speed.
//
// Constants: T (element type), ACTIVATION, and those of common/row_tile.cuh.

#include "common/activation.cuh"
#include "common/ptx/sync.cuh"
#include "common/row_grid.cuh"
#include "common/row_tile.cuh"

struct Params {
  Rows<const T> x;
  Rows<T> y;
  RowGrid rows;
  int width;  // of y
  uint32_t row_tiles;
};

__device__ Tile<T> gate_times_up(const Tile<T>& gate, const Tile<T>& up) {
  Tile<T> y;
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    auto values = to_floats(gate.vectors[v]);
    const auto factors = to_floats(up.vectors[v]);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) values[i] = activate<ACTIVATION>(values[i]) * factors[i];
    y.vectors[v] = from_floats<T>(values);
  }
  return y;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gated_activation(const __grid_constant__ Params p) {
  const uint32_t row = blockIdx.x / p.row_tiles * BLOCK_ROWS + threadIdx.x / ROW_THREADS;
  const RowIndex index = p.rows.locate(row);
  const Columns columns = {int(blockIdx.x % p.row_tiles) * TILE,
                           row < p.rows.num_rows ? p.width : 0};
  const T* x = index.in(p.x);
  T* y = index.in(p.y);
  release_next_kernel();
  wait_for_prior_kernel();

  store_tile(y, columns, gate_times_up(load_tile(x, columns), load_tile(x + p.width, columns)));
}
