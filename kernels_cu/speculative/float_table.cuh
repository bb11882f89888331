// A field of Params: an array of any float dtype, of up to three axes with any strides, or None.
// ops/speculative/final.py fills it.
#pragma once

#include "common/arrays.cuh"

struct FloatTable {
  Floats elements;  // one after another from the array's first
  int64_t strides[3];

  __device__ explicit operator bool() const { return elements.data != nullptr; }

  __device__ float operator()(int i, int j, int k = 0) const {
    return elements[i * strides[0] + j * strides[1] + k * strides[2]];
  }
};
