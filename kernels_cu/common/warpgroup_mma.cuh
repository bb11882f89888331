// A warpgroup's product of an Accumulator's rows with a SharedTile. Hopper only.
#pragma once

#include "common/ptx/wgmma.cuh"

// Starts sums = a b^T, or adds that, over STEPS of b from `first_step` on. `a` is a TileOperand or
// an array of Fragments. It goes between wgmma_fence and wgmma_commit.
template <int STEPS, typename A, typename B = A, typename Sums, typename Left, typename Tile,
          bool IS_TRANSPOSED>
__device__ void warpgroup_mma(Sums& sums, const Left& a, TileOperand<Tile, IS_TRANSPOSED> b,
                              bool accumulate = false, int first_step = 0) {
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    wgmma<A, B, IS_TRANSPOSED>(sums, a[step], b[first_step + step], step > 0 || accumulate);
  }
}
