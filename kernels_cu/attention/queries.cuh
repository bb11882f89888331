// The portable kernel's queries, as they meet keys that are codes.
//
// Codes widen to float16 in the fewest instructions, so q is converted instead, in place, and takes
// in the keys' scales per channel. Each row counts in a `query_unit` of its own.
#pragma once

#include "attention/softmax.cuh"
#include "attention/tiles.cuh"

// One row of a tile of T, which LINE_CHUNKS adjacent threads share.
template <int COLUMNS>
class QueryConversion {
 public:
  template <typename Tile>
  __device__ QueryConversion(Tile& tile, int row, const float* scales) {
#pragma unroll
    for (int i = 0; i < RUNS; ++i) {
      if (column(i) >= COLUMNS) break;
      runs[i] = to_floats(load<RUN>(tile.at(row, column(i))));
#pragma unroll
      for (int j = 0; K_BY_CHANNEL && j < RUN; ++j) runs[i][j] *= scales[column(i) + j];
    }
  }

  // By the whole warp.
  __device__ float largest() const {
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < RUNS * RUN; ++i) largest = fmaxf(largest, fabsf(runs[i / RUN][i % RUN]));
    return reduce_lanes<LINE_CHUNKS>(largest, Max{});
  }

  template <typename Tile>
  __device__ void write(Tile& tile, int row, float unit) {
#pragma unroll
    for (int i = 0; i < RUNS; ++i) {
      if (column(i) >= COLUMNS) break;
#pragma unroll
      for (float& x : runs[i].elements) x *= rcp_approx(unit);
      store(reinterpret_cast<float16*>(tile.at(row, column(i))), from_floats<float16>(runs[i]));
    }
  }

 private:
  static constexpr int RUN = CHUNK_BYTES / sizeof(T), RUNS = ceil_div(COLUMNS, LINE_CHUNKS* RUN);

  __device__ static int column(int i) {
    return (i * LINE_CHUNKS + threadIdx.x % LINE_CHUNKS) * RUN;
  }

  Vector<float, RUN> runs[RUNS] = {};
};
