// Decodes FastDeploy's WINT2 weights, in which a byte stands for four adjacent codes of six bits.
//
// Each feature has a line of its own: bits = round(byte * slope + offset). The codes are the fields
// of those bits that start at 9, 6, 3 and 0, less 32, so each shares three bits with the next.
#pragma once

#include "linear/decode.cuh"
#include "linear/tiling.cuh"

struct Line {
  float slope;
  float offset;

  // Two pairs of T.
  __device__ void decode(uint32_t* pairs, uint32_t byte) const {
    using namespace codes;
    constexpr uint32_t BASE = powers_of_two<T>(MANTISSA_BITS<T>), ONES = powers_of_two<T>(0);
    const uint32_t bits = int(floorf(fmaf(byte, slope, offset) + 0.5f));
    const uint32_t fields = __byte_perm(bits >> 3, bits, 0x5410);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t biased = mask_and_flip(fields >> (6 - 6 * i), twice(63), BASE);
      pairs[i] = fma_pair<T>(biased, ONES, SIGNS | BASE | twice(32));
    }
  }
};

// One for each row of the block's tile.
__device__ inline Line* tile_lines() {
  __shared__ Line lines[BLOCK_FEATURES];
  return lines;
}

// By the whole block, which must synchronise before it decodes.
template <typename AnyTile>
__device__ void read_lines(const Problem& problem, const AnyTile& tile) {
  const int batch = tile.weight_batch();
  for (int row = threadIdx.x; row < BLOCK_FEATURES; row += THREADS) {
    const int feature = weight_row(problem, tile, row);
    tile_lines()[row] = {load_word<float>(problem.slopes.row(batch, feature)),
                         load_word<float>(problem.offsets.row(batch, feature))};
  }
}
