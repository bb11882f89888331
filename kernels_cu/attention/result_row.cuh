// One of a thread's two rows of results, on its way from wgmma's registers to memory.
#pragma once

#include "attention/softmax.cuh"
#include "common/ptx/warpgroup.cuh"
#include "common/tile.cuh"

// A lane's sums are pairs of columns. A pass through shared memory gives it a vector of each run.
constexpr int LANE_COLUMNS = CHUNK_BYTES / sizeof(T);
constexpr int RUN_COLUMNS = ROW_LANES * LANE_COLUMNS;
using StagedRun =
    SharedTile<T, WARP_SIZE / ROW_LANES, RUN_COLUMNS>;  // a run of each of a warp's rows

// A lane's part in that pass: where in a StagedRun it stores and loads, and the column of
// the run at which its vector starts.
struct Pass {
  int lane = lane_index();
  int column = lane % ROW_LANES * LANE_COLUMNS;
  uint32_t stored = StagedRun::swizzled(lane % 8, lane / 8 * CHUNK_BYTES);
  uint32_t loaded = StagedRun::swizzled(lane / ROW_LANES, lane % ROW_LANES * CHUNK_BYTES);
};

// The sums stay as they are: if they were scaled in place, the compiler would move them between
// registers at every step.
template <int WIDTH>
struct ResultRow {
  const Accumulator<WIDTH>& sums;
  int i;
  float factor;

  __device__ float2 pair(int block) const {
    return {sums[4 * block + 2 * i] * factor, sums[4 * block + 2 * i + 1] * factor};
  }

  template <int COLUMNS>
  __device__ void write_floats(float* row) const {
    float* columns = row + sums.column(0);
#pragma unroll
    for (int block = 0; block < COLUMNS / 8; ++block) store_word(columns + 8 * block, pair(block));
  }

  // By the whole warp, which must synchronise before it loads.
  __device__ void stage(uint8_t* stored, int run) const {
    uint32_t pairs[ROW_LANES];
#pragma unroll
    for (int m = 0; m < ROW_LANES; ++m) {
      const float2 values = pair(run * ROW_LANES + m);
      pairs[m] = pack_pair<T>(values.x, values.y);
    }
    stmatrix(stored, pairs);
  }
};
