// The zero points of keys or values, which all pages and tokens share: element = (code - zero) *
// scale. They are int8 or float32, so at most one of the two arrays exists.
#pragma once

#include "common/arrays.cuh"

// Of one head. The kind that is missing counts as 0.
struct HeadZeros {
  const int8_t* integers;
  const float* floats;

  __device__ float integer(int index) const {
    return integers ? load_word<int8_t>(integers + index) : 0;
  }
  __device__ float real(int index) const { return floats ? load_word<float>(floats + index) : 0; }
  __device__ float operator[](int index) const { return integer(index) + real(index); }

  // The code of so many steps of the scale, before it saturates.
  __device__ float code_of(float steps, int index) const {
    return rintf(steps + real(index)) + integer(index);
  }
};

struct ZeroPoints {
  Rows<const int8_t> integers;  // indexed like the scales, or null
  Rows<const float> floats;

  __device__ HeadZeros of_head(int64_t layer, int head) const {
    return {integers.row(layer, 0, 0, head), floats.row(layer, 0, 0, head)};
  }
};
