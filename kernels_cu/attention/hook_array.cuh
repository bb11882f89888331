// An array as a user's hook sees it: `table(i, j)`, with each index clamped into range.
#pragma once

#include "common/arrays.cuh"
#include "common/ptx/convert.cuh"

template <typename Element, int AXES>
struct HookArray {
  Rows<const Element> elements;  // each a row of its own, so that every stride is free
  int sizes[4];

  __device__ int size(int axis) const { return sizes[axis]; }

  // 16-bit floats come as float.
  template <typename... Indices>
  __device__ auto operator()(Indices... indices) const {
    static_assert(sizeof...(Indices) == AXES, "an array takes one index for each of its axes");
    const int wanted[] = {int(indices)..., 0};
    const Element* address = elements.data;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
      address += min(max(wanted[axis], 0), sizes[axis] - 1) * elements.strides[axis];
    }
    if constexpr (sizeof(Element) == 2) {
      return to_float(load_word<Element>(address));
    } else {
      return load_word<Element>(address);
    }
  }
};
