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

extern "C" __global__ void __launch_bounds__(THREADS)
    gated_activation(const __grid_constant__ Params p) {
  Place place = p.grid.locate();
  const T* gate = place.index.in(p.x);
  release_next_kernel();
  wait_for_prior_kernel();

  p.valid.mark(place);
  const Columns columns = place.to_read();
  const Tile<T> gates = load_tile(gate, columns), ups = load_tile(gate + p.grid.width, columns);
  const auto gated = [](float gate, float up) { return apply_gate<ACTIVATION>(gate, up); };
  p.output.write(place, combine_tiles(gates, ups, gated));
}
