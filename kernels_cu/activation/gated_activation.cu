// SwiGLU, GeGLU and the like: y = activation(gate) * up, where each row of x is [gate | up], or
// unless IS_GATED just y = activation(x). A bias is added to x first; with offsets, that of the
// row's expert.
//
// A block takes one tile of its rows, so that even a single row spreads over many SMs. Memory
// bounds the speed.
//
// Constants: T (element type), ACTIVATION, IS_GATED, HAS_BIAS, HAS_SWIGLU (constants other than
// gpt-oss's), and those of the included files.

#include "common/activation.cuh"
#include "common/ptx/sync.cuh"
#include "common/reduce.cuh"
#include "common/row_output.cuh"
#include "common/segments.cuh"
#include "common/valid_tokens.cuh"

struct Params {
  Rows<const T> x;
  TileGrid grid;  // over y
  ValidTokens valid;
  Floats alpha;  // of clamped_swiglu, for each row of a matrix
  Floats beta;
  Floats limit;
  Output output;
  Rows<const T> bias;  // [experts, the width of x]
  Integers offsets;
  int experts;
};

__device__ Tile<float> biased(const Tile<T>& x, const T* bias, Columns columns) {
  const Tile<float> values = convert_tile<float>(x);
  return HAS_BIAS ? combine_tiles(values, load_tile(bias, columns), Sum{}) : values;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gated_activation(const __grid_constant__ Params p) {
  Place place = p.grid.locate();
  const T* gate = place.index.in(p.x);
  release_next_kernel();
  wait_for_prior_kernel();

  p.valid.mark(place);
  const Columns columns = place.to_read();
  const Tile<T> gates = load_tile(gate, columns),
                ups = IS_GATED ? load_tile(gate + p.grid.width, columns) : gates;
  const T* bias = p.bias.row(HAS_BIAS ? segment_of(p.offsets, p.experts, place.index.outer) : 0);
  Swiglu swiglu;
  if (HAS_SWIGLU && columns.has(0)) {
    const uint32_t row = place.index.outer;
    swiglu = {p.alpha[row], p.beta[row], p.limit[row]};
  }
  const auto apply = [&](float gate, float up) {
    if (!IS_GATED) return place.is_padding ? 0.0f : activate<ACTIVATION>(gate);
    return apply_gate<ACTIVATION>(gate, up, swiglu);
  };
  const Tile<float> first = biased(gates, bias, columns);
  const Tile<float> second = IS_GATED ? biased(ups, bias + p.grid.width, columns) : first;
  p.output.write(place, convert_tile<T>(combine_tiles(first, second, apply)));
}
