// The products of a chunk's queries and keys with its keys, by one warp.
#pragma once

#include "recurrent/chunk.cuh"

struct Products {
  Triangle<Square> kk = {}, qk = {};
};

// Whether an entry's column is in the first half of an aligned run of `2 * half` tokens, and its
// row in the second. Each entry below the diagonal is so for exactly one power of two.
__device__ inline bool is_split_at(int half, int entry) {
  const int row = Square::row(entry), column = Square::column(entry);
  return (row & half) && (row ^ half) / half == column / half;
}

// Entry [i][i] of two squares on the diagonal, to lane i.
__device__ float diagonal_by_lane(const Square& first, const Square& second) {
  const int lane = lane_index(), holder = lane % 8 * 4 + lane % 8 / 2;
  float own = 0.0f;
#pragma unroll
  for (int eighth = 0; eighth < CHUNK / 8; ++eighth) {
    const float* pair = (eighth < 2 ? first : second).entries + eighth % 2 * 6;
    const float held = lane / 4 % 2 ? pair[1] : pair[0];
    const float entry = __shfl_sync(FULL_WARP, held, holder);
    if (lane / 8 == eighth) own = entry;
  }
  return own;
}

// The sum of squares of the lane's token, among the KEYS or the QUERIES.
__device__ float sum_of_squares(Chunk& chunk, int matrix) {
  Square sums[TOKEN_SQUARES] = {};
#pragma unroll
  for (int i = 0; i < KEY_SQUARES * TOKEN_SQUARES; ++i) {
    const int down = i % TOKEN_SQUARES, step = i / TOKEN_SQUARES;
    mma<T>(sums[down], chunk.qk.left(matrix + down, step), chunk.qk.right(matrix + down, step));
  }
  return diagonal_by_lane(sums[0], sums[1]);
}

// Without decay, which the caller multiplies in.
__device__ Products plain_products(Chunk& chunk) {
  Products sums;
#pragma unroll
  for (int step = 0; step < KEY_SQUARES; ++step) {
    const RightFragment columns[] = {chunk.qk.right(KEYS, step), chunk.qk.right(KEYS + 1, step)};
#pragma unroll
    for (int down = 0; down < TOKEN_SQUARES; ++down) {
      const Fragment q = chunk.qk.left(QUERIES + down, step);
      const Fragment k = DELTA ? chunk.qk.left(KEYS + down, step) : Fragment{};
#pragma unroll
      for (int across = 0; across <= down; ++across) {
        mma<T>(sums.qk(down, across), q, columns[across]);
        if (DELTA) mma<T>(sums.kk(down, across), k, columns[across]);
      }
    }
  }
  return sums;
}
