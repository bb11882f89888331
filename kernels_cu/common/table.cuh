// A field of Params: an int32 or int64 array of up to three axes with any strides, or None.
// ops/table.py fills it.
#pragma once

#include "common/arrays.cuh"

struct Table {
  Rows<int32_t> elements;  // the strides count elements of the true width
  bool wide;

  __device__ explicit operator bool() const { return bool(elements); }

  __device__ int64_t operator()(int64_t i, int64_t j, int64_t k = 0) const {
    if (wide) return load_word<int64_t>(as_wide(i, j, k));
    return load_word<int32_t>(elements.row(i, j, k));
  }

  // The entry if it is from 0 to `size - 1`, or else -1.
  __device__ int index_below(int size, int64_t i, int64_t j) const {
    const int64_t entry = (*this)(i, j);
    return entry >= 0 && entry < size ? entry : -1;
  }

  __device__ void set(int64_t i, int64_t j, int64_t value) const {
    if (wide) return store_word(as_wide(i, j, 0), value);
    store_word(elements.row(i, j), int32_t(value));
  }

  __device__ int64_t* as_wide(int64_t i, int64_t j, int64_t k) const {
    return reinterpret_cast<int64_t*>(elements.data) + (elements.row(i, j, k) - elements.data);
  }
};
