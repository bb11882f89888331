// Reads rows of x, times a smoothing factor per column, and hands them to an output that quantizes
// or measures them. Memory bounds the speed.
//
// Constants: T, Smoothing (element types), IS_ALIGNED, HAS_SMOOTHING, HAS_SOURCES, HAS_OFFSETS,
// and those of the included files.

#include "common/ptx/sync.cuh"
#include "common/row_output.cuh"
#include "common/segments.cuh"
#include "common/valid_tokens.cuh"

struct Params {
  Rows<const T> x;
  Rows<const Smoothing> smoothing;
  int64_t smoothing_expert_stride;
  Integers sources;  // the row of x that each row takes
  int64_t num_sources;
  Integers offsets;
  int num_experts;
  TileGrid grid;
  ValidTokens valid;
  Output output;
};

__device__ Tile<float> smoothed(const Tile<T>& x, const Tile<Smoothing>& smoothing) {
  Tile<float> product;
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    const auto values = to_floats(x.vectors[v]), factors = to_floats(smoothing.vectors[v]);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) product.vectors[v][i] = __fmul_rn(values[i], factors[i]);
  }
  return product;
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize(const __grid_constant__ Params p) {
  Place place = p.grid.locate();
  const T* x = place.index.in(p.x);
  release_next_kernel();
  wait_for_prior_kernel();

  p.valid.mark(place);
  const int64_t row = place.index.outer;  // sources and offsets come with one leading axis
  if (HAS_OFFSETS) {
    place.expert = segment_of(p.offsets, p.num_experts, row);
    place.is_padding |= row < p.offsets[0] || row >= p.offsets[p.num_experts];
  }
  if (HAS_SOURCES && place.to_read().end > 0) {
    const int64_t source = p.sources[row];
    place.is_padding = source < 0 || source >= p.num_sources;
    x = p.x.row(source);
  }

  const Tile<T> tile = load_tile<IS_ALIGNED>(x, place.to_read());
  if constexpr (HAS_SMOOTHING) {
    const Smoothing* factors =
        place.index.in(p.smoothing) + place.expert * p.smoothing_expert_stride;
    p.output.write(place, smoothed(tile, load_tile<IS_ALIGNED>(factors, place.to_read())));
  } else {
    p.output.write(place, tile);
  }
}
