// One warp's part of one step: from tiles in shared memory, through registers, to its sums.
#pragma once

#include "common/ptx/mma.cuh"
#include "linear/tile_copy.cuh"
#include "linear/tiling.cuh"

constexpr int RUN = 32;  // elements along the depth that are read at once: two mmas' worth
constexpr int STEP_BYTES = STEP_DEPTH * sizeof(T);

using WeightTile = SharedTile<BLOCK_FEATURES, STEP_BYTES>;
using XTile = SharedTile<BLOCK_TOKENS, STEP_BYTES>;

__device__ inline void multiply_step(WarpSums& sums, const WeightTile& weights, const XTile& xs) {
  const Place place;
  const uint32_t slice_byte = place.slice * WARP_DEPTH * sizeof(T);
  const uint32_t weight_offset = WeightTile::offset(place.feature + place.lane % 16,
                                                    slice_byte + place.lane / 16 * CHUNK_BYTES);
  const uint32_t x_offset =
      XTile::offset(place.token + place.lane % 8, slice_byte + place.lane / 8 * CHUNK_BYTES);
#pragma unroll
  for (int byte = 0; byte < WARP_DEPTH * sizeof(T); byte += RUN * sizeof(T)) {
    uint32_t x[TOKEN_MMAS][4];
#pragma unroll
    for (int t = 0; t < TOKEN_MMAS; ++t) {
      ldmatrix(x[t], xs.bytes + (x_offset ^ byte) + t * MMA_TOKENS * STEP_BYTES);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int f = 0; f < FEATURE_MMAS; ++f) {
        uint32_t w[4];
        ldmatrix(w, weights.bytes + (weight_offset ^ (byte + half * 2 * CHUNK_BYTES)) +
                        f * MMA_FEATURES * STEP_BYTES);
#pragma unroll
        for (int t = 0; t < TOKEN_MMAS; ++t) {
          mma_m16n8k16<T>(sums[f][t], w, x[t][2 * half], x[t][2 * half + 1]);
        }
      }
    }
  }
}
