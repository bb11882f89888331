// An RMS norm of x within the portable GEMM, if the product NORMALIZES:
//
//   rmsnorm(x, g) . w = (x g) . w / sqrt(mean(x^2) + eps)
//
// The norm's weight g passes through the stages like one more row of x. Every block works the mean
// out for itself, which only pays with few tokens. It rules out split-K.
#pragma once

#include "linear/run_reader.cuh"

using NormTile = CodeTile<1, STEP_BYTES<XFormat>>;
using NormReader = RunReader<XFormat, BLOCK_TOKENS, 1>;
using NormCopier = TileCopier<1, STEP_BYTES<XFormat>, CHUNK_BYTES, false>;

// Only a kernel that NORMALIZES spends memory on them.
__device__ inline NormTile& norm_tile(int stage) {
  __shared__ NormTile tiles[STAGES];
  return tiles[stage];
}

// For each eight of a warp's tokens, their products with each other. The diagonal has the squares.
struct Squares {
  Accumulator<MMA_TOKENS> grams[TOKEN_MMAS];

  __device__ void add(const Pairs (&x)[TOKEN_MMAS]) {
#pragma unroll
    for (int t = 0; t < TOKEN_MMAS; ++t) {
#pragma unroll
      for (int p = 0; p < RUN_PAIRS; p += 2) {
        mma<T>(grams[t], {uint4{x[t][p], 0, x[t][p + 1], 0}}, x[t][p], x[t][p + 1]);
      }
    }
  }

  // Calls `use(token of the tile, its sum)` in the lanes that hold one.
  template <typename Use>
  __device__ void for_each(Use use) const {
    const Place place;
    if (place.feature != 0 || place.member != place.group / 2) return;
#pragma unroll
    for (int t = 0; t < TOKEN_MMAS; ++t) {
      use(place.token + t * MMA_TOKENS + place.group, place.group % 2 ? grams[t][1] : grams[t][0]);
    }
  }
};

// Takes a run of x into the sums of squares, and then multiplies it by the norm's weight.
__device__ inline void weigh_run(Pairs (&x)[TOKEN_MMAS], Squares& squares, const NormReader& norm,
                                 int k) {
  Pairs weight;
  read_x(weight, norm, 0, k);
  if (norm.place.feature == 0) squares.add(x);
#pragma unroll
  for (int t = 0; t < TOKEN_MMAS; ++t) {
#pragma unroll
    for (int p = 0; p < RUN_PAIRS; ++p) x[t][p] = fma_pair<T>(x[t][p], weight[p], codes::SIGNS);
  }
}
