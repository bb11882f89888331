// Where the rows of rmsnorm.cu come from: here, an array. To sum them over GPUs first, comm/norm.py
// puts another file with an `Input` in this one's place.
#pragma once

#include "common/arrays.cuh"

struct Input {
  Rows<const T> rows;

  // Where to read the row that starts at `row`. Every thread of the block must call it.
  __device__ const T* fetch(const T* row, int width) const { return row; }
};
