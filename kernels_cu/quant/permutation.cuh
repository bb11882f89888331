// y[j] = x[order[j]] along a row, or zero where that is no column. A thread takes one element at a
// time. A row stays in L1 while it is gathered, so memory bounds the speed.
//
// Constants: T (element type).
#pragma once

#include "common/arrays.cuh"
#include "common/vector.cuh"

struct Permutation {
  Rows<const T> x;
  Rows<const int32_t> order;
  Rows<T> y;
  int x_width;
  int y_width;

  // By the block, which is one of so many `parts` that share the row.
  __device__ void apply(const T* x_row, const int32_t* order_row, T* y_row, int part = 0,
                        int parts = 1) const {
#pragma unroll 4
    for (int column = part * THREADS + threadIdx.x; column < y_width; column += parts * THREADS) {
      const uint32_t source = load_word<int32_t>(order_row + column);
      store_word(y_row + column, source < x_width ? load<1>(x_row + source)[0] : T{});
    }
  }
};
