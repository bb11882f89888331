// An `Output` that only finds each block's range, for blocks that no single tile holds. The ranges
// start as zero. A maximum does not depend on the order, so the result is the same every time.
#pragma once

#include "quant/range.cuh"

struct Output {
  Blocks blocks;
  PerBlock<float> ranges;  // above, then below

  // Floats that are not negative sort as their bits do. Looking first spares most of the atomics.
  __device__ static void raise(float* reach, float value) {
    if (value > load_word<float>(reach)) {
      atomicMax(reinterpret_cast<uint32_t*>(reach), __float_as_uint(value));
    }
  }

  __device__ void record(const Place& place, int column, Range range) const {
    if (column >= place.to_read().end) return;
    float* total = ranges.at(blocks.locate(place.index, column));
    raise(total, range.above);
    if (HAS_ZEROS) raise(total + 1, range.below);
  }

  template <typename Element>
  __device__ void write(const Place& place, const Tile<Element>& tile) const {
    if constexpr (BLOCK_WIDTH == 0) {
      const Range range = tile_range(tile);
      if (threadIdx.x % ROW_THREADS == 0) record(place, place.columns[0], range);
    } else {
      const SpanRanges spans = span_ranges(tile);
      if (threadIdx.x % BLOCK_LANES != 0) return;
#pragma unroll
      for (int v = 0; v < THREAD_VECTORS; ++v) {
#pragma unroll
        for (int s = 0; s < SPANS; ++s) record(place, place.columns[v] + s * SPAN, spans.of[v][s]);
      }
    }
  }
};
