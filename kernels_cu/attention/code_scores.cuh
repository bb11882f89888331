// q k^T on the FP8 tensor cores of sm_89 and sm_120, where both are FP8 already. Nothing is widened
// or rounded. The product with v stays in 16 bits, so that the weights keep theirs.
//
// Constants: MULTIPLIES_FP8.
#pragma once

#include "attention/layout.cuh"
#include "common/ptx/narrow_mma.cuh"

constexpr int FP8_MMA_COLUMNS = 32;
constexpr int PROMOTED_COLUMNS = 128;  // whose sum may stay in sm_89's 13 bits

// 16 rows by an mma's columns.
template <typename Tile>
__device__ Fragment read_codes(Tile& tile, uint32_t first_row, uint32_t column) {
  Fragment codes;
  const uint32_t lane = lane_index();
  ldmatrix(codes.elements,
           tile.at(first_row + lane % FRAGMENT, column + lane / FRAGMENT * CHUNK_BYTES));
  return codes;
}

template <typename Queries, typename Keys>
__device__ void multiply_codes(Accumulator<WARP_KEYS>& scores, Queries& queries, Keys& keys,
                               WarpPlace warp) {
  static_assert(Keys::ROW_BYTES % FP8_MMA_COLUMNS == 0 && sizeof(typename Queries::Element) == 1);
#pragma unroll
  for (int first = 0; first < KEY_COLUMNS; first += PROMOTED_COLUMNS) {
    Accumulator<WARP_KEYS> sums = {};
#pragma unroll
    for (int column = first; column < first + PROMOTED_COLUMNS; column += FP8_MMA_COLUMNS) {
      if (column >= KEY_COLUMNS) break;
      const Fragment q = read_codes(queries, warp.row, column);
#pragma unroll
      for (int key = 0; key < WARP_KEYS; key += FRAGMENT) {
        const Fragment k = read_codes(keys, warp.key + key, column);
#pragma unroll
        for (int i = 0; i < 2; ++i)
          mma_fp8<Query, Cached>(sums.part<8>(key / 8 + i).entries, q.elements, k[i], k[i + 2]);
      }
    }
    scores = sums.of([&](int e) { return first == 0 ? sums[e] : scores[e] + sums[e]; });
  }
}
