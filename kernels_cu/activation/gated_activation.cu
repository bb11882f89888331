// y = activation(gate) * up, where each row of x is [gate | up].
//
// A block takes one tile of its rows, so that even a single row spreads over many SMs. Memory
// bounds the speed.
//
// Constants: T (element type), ACTIVATION, and those of the included files.

#include "common/activation.cuh"
#include "common/ptx/sync.cuh"
#include "common/row_output.cuh"
#include "common/valid_tokens.cuh"

struct Params {
  Rows<const T> x;
  TileGrid grid;  // over y
  ValidTokens valid;
  Output output;
};

__device__ Tile<T> gate_times_up(const Tile<T>& gate, const Tile<T>& up) {
  Tile<T> y;
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    auto values = to_floats(gate.vectors[v]);
    const auto factors = to_floats(up.vectors[v]);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) values[i] = apply_gate<ACTIVATION>(values[i], factors[i]);
    y.vectors[v] = from_floats<T>(values);
  }
  return y;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gated_activation(const __grid_constant__ Params p) {
  Place place = p.grid.locate();
  const T* gate = place.index.in(p.x);
  release_next_kernel();
  wait_for_prior_kernel();

  p.valid.mark(place);
  const Columns columns = place.to_read();
  p.output.write(place,
                 gate_times_up(load_tile(gate, columns), load_tile(gate + p.grid.width, columns)));
}
