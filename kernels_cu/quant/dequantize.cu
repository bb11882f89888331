// y = (code - zero) * scale * global_scale. Memory bounds the speed.
//
// Constants: T, Code, Stored (holds codes), Scale, GlobalScale, Zero (element types), LAYOUT,
// HAS_ZEROS, HAS_GLOBAL_SCALE, IS_ALIGNED, and those of the included files.

#include "common/ptx/sync.cuh"
#include "quant/blocks.cuh"

constexpr int VECTOR_BYTES = VECTOR * CODE_BITS<Code> / 8;

struct Params {
  Rows<const Stored> values;
  PerBlock<const Scale> scales;
  PerBlock<const Zero> zeros;
  PerBlock<const GlobalScale> global_scale;
  Rows<T> y;
  Blocks blocks;
  TileGrid grid;
};

__device__ Vector<float, VECTOR> dequantize_vector(const Params& p, RowIndex index, int column) {
  const auto* row = reinterpret_cast<const uint8_t*>(index.in(p.values));
  auto values = decode<Code>(load<VECTOR_BYTES>(row + uint32_t(column) / VECTOR * VECTOR_BYTES));
#pragma unroll
  for (int first = 0; first < VECTOR; first += SPAN) {
    const Block block = p.blocks.locate(index, column + first);
    const float scale = p.scales.read<LAYOUT>(block);
    const float global_scale = HAS_GLOBAL_SCALE ? p.global_scale.read({index}) : 1.0f;
    const float zero = HAS_ZEROS ? load_word<Zero>(p.zeros.at(block)) : 0;
#pragma unroll
    for (int i = first; i < first + SPAN; ++i) {
      if (HAS_ZEROS) values[i] -= zero;
      values[i] = multiply_with_subnormals(values[i], scale);
      if (HAS_GLOBAL_SCALE) values[i] *= global_scale;
    }
  }
  return values;
}

extern "C" __global__ void __launch_bounds__(THREADS) dequantize(const __grid_constant__ Params p) {
  const Place place = p.grid.locate();
  release_next_kernel();
  wait_for_prior_kernel();

  Tile<T> tile;
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    if (!place.columns.has(v)) break;
    tile.vectors[v] = from_floats<T>(dequantize_vector(p, place.index, place.columns[v]));
  }
  store_tile<IS_ALIGNED>(place.index.in(p.y), place.columns, tile);
}
