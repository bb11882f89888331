// Numbers the rows of arrays with any leading axes, which ops/rows.py has merged into three.
#pragma once

#include "common/arrays.cuh"

struct RowIndex {
  uint32_t outer, middle, inner;

  template <typename Element>
  __device__ Element* in(const Rows<Element>& array) const {
    return array.row(outer, middle, inner);
  }
};

struct RowGrid {
  int num_rows;
  int middle_size;
  int inner_size;

  __device__ RowIndex locate(uint32_t row) const {
    if (middle_size == 1) return {row, 0, 0};  // the usual case: all axes merged into one
    const uint32_t plane = row / inner_size;
    return {plane / middle_size, plane % middle_size, row % inner_size};
  }
};

// A row's number along some of the original axes alone.
struct RowCounter {
  int strides[3];

  __device__ uint32_t operator[](RowIndex row) const {
    return row.outer * strides[0] + row.middle * strides[1] + row.inner * strides[2];
  }
};
