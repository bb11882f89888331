// In place of norm/row_input.cuh: a block's row is summed over the ranks, into shared memory. It
// must have one row, which fits a box.
#pragma once

#include "comm/all_reduce.cuh"
#include "common/arrays.cuh"

static_assert(ROW_THREADS == THREADS);

struct Input {
  Rows<const T> rows;
  Peers peers;

  __device__ const T* fetch(const T* row, int width) const {
    __shared__ uint4 words[BOX_BYTES / 16];
    T* sums = reinterpret_cast<T*>(words);
    Lane lane(peers);
    all_reduce(lane, row, sums, width);
    __syncthreads();
    return sums;
  }
};
