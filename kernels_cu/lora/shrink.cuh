// low[row, part] = a[the row's adapter, part] x[row], up to that adapter's rank.
//
// A block makes FEATURE_TILES times 8 entries of one part. Its warps take turns at steps along the
// depth, in the same way in both kernels, which therefore give the same bits.
//
// Constants: those of adapters.cuh.
#pragma once

#include "lora/adapters.cuh"

constexpr int WARPS = THREADS / WARP_SIZE, FEATURES = FEATURE_TILES * RUN_ROWS;
constexpr int BLOCK_STEP = WARPS * RUN_STEP;
static_assert(FEATURE_TILES <= WARPS && DEPTH_RUN == RUN);

struct Params {
  Adapters adapters;
  Rows<const T> x;       // [row, depth]
  Rows<const Weight> a;  // [adapter, expert, part * max_rank + r, depth]
  Rows<Low> low;         // [row, part, r], filled up with zeros to a whole run
  int depth;
  int part_blocks;
};

// A block's entries of `low`.
struct Entries {
  int part;
  int first;

  __device__ explicit Entries(const Params& p)
      : part(blockIdx.y / p.part_blocks), first(blockIdx.y % p.part_blocks * FEATURES) {}

  __device__ const Weight* weights(const Params& p, const Group& group, int row = 0) const {
    return p.a.row(group.adapter, group.expert, part * p.adapters.max_rank + first + row);
  }
};

using WarpSums = float2[ROW_RUNS][FEATURE_TILES][WARPS][WARP_SIZE];

// Adds up the warps' sums. By the whole block.
__device__ void write_low(const Params& p, const Group& group, Entries entries, Sums& sums,
                          WarpSums& shared) {
  const int warp = own_warp(), r = entries.first + warp * RUN_ROWS;
#pragma unroll
  for (int i = 0; i < ROW_RUNS * FEATURE_TILES; ++i) {
    const int run = i / FEATURE_TILES, tile = i % FEATURE_TILES;
    shared[run][tile][warp][lane_index()] = {sums.at(run, tile, 0), sums.at(run, tile, 1)};
  }
  __syncthreads();
#pragma unroll
  for (int run = 0; run < ROW_RUNS; ++run) {
    if (warp >= FEATURE_TILES || r >= group.rank || !group.has(run)) continue;
    Vector<float, 2> pair = {};
#pragma unroll
    for (const auto& of_warp : shared[run][warp]) {
      pair[0] += of_warp[lane_index()].x;
      pair[1] += of_warp[lane_index()].y;
    }
    Low* low = p.low.row(group.rows[run], entries.part) + r + Accumulator<RUN_ROWS>::column(0);
    store(low, from_floats<Low>(pair));
  }
  __syncthreads();
}
