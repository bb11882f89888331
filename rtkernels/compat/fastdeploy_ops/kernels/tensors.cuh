// How these kernels see FastDeploy's tensors. _kernels.py fills a Params from a function's
// arguments of the same names, and takes an array that is not `const` to be written.
//
// An array has up to two axes, any strides and any width of element. An index outside it reads -1,
// or 0 of reals, and writes nothing: so a wild entry does no harm, and None is an empty array.
#pragma once

#include "common/arrays.cuh"

// What _kernels.py holds the arguments to.
constexpr int PER_SLOT = 1;  // an array with a row for each of the batch's `slots`, or more
constexpr int OPTIONAL = 2;  // one that may be None
using Positive = int;

struct Elements {
  void* data;
  int64_t rows;
  int64_t columns;
  int64_t row_bytes;
  int64_t column_bytes;
  int width;
  bool is_bfloat16;

  __device__ void* find(int64_t i, int64_t j) const {
    if (i < 0 || i >= rows || j < 0 || j >= columns) return nullptr;
    return static_cast<uint8_t*>(data) + i * row_bytes + j * column_bytes;
  }
};

// Stands for one element, as a reference would.
struct Integer {
  void* address;
  int width;

  __device__ operator int64_t() const {
    if (address == nullptr) return -1;
    if (width == 1) return load_word<uint8_t>(address);
    return width == 4 ? load_word<int32_t>(address) : load_word<int64_t>(address);
  }

  __device__ void operator=(int64_t value) const {
    if (address == nullptr) return;
    if (width == 1) return store_word(address, uint8_t(value));
    width == 4 ? store_word(address, int32_t(value)) : store_word(address, value);
  }

  __device__ void operator=(const Integer& other) const { *this = int64_t(other); }
  __device__ void operator+=(int64_t more) const { *this = *this + more; }
};

struct Real {
  void* address;
  int width;
  bool is_bfloat16;

  __device__ operator float() const {
    if (address == nullptr) return 0;
    if (width == 4) return load_word<float>(address);
    const uint16_t bits = load_word<uint16_t>(address);
    return is_bfloat16 ? to_float(bfloat16{bits}) : to_float(float16{bits});
  }

  __device__ void operator=(float value) const {
    if (address == nullptr) return;
    if (width == 4) return store_word(address, value);
    store_word(address,
               is_bfloat16 ? from_float<bfloat16>(value).bits : from_float<float16>(value).bits);
  }

  __device__ void operator=(const Real& other) const { *this = float(other); }
};

// Of bool, bytes, int32 or int64. `x[i]` is `x(i, 0)`, since FastDeploy's vectors are mostly `[n,
// 1]`.
template <int KIND = 0>
struct Ints {
  Elements all;

  __device__ bool is_given() const { return all.width > 0; }
  __device__ Integer operator()(int64_t i, int64_t j) const { return {all.find(i, j), all.width}; }
  __device__ Integer operator[](int64_t i) const { return (*this)(i, 0); }

  __device__ bool has(int64_t value) const {
    for (int64_t i = 0; i < all.rows; ++i) {
      if ((*this)[i] == value) return true;
    }
    return false;
  }
};

// Of float16, bfloat16 or float32.
template <int KIND = 0>
struct Reals {
  Elements all;

  __device__ bool is_given() const { return all.width > 0; }
  __device__ Real operator()(int64_t i, int64_t j) const {
    return {all.find(i, j), all.width, all.is_bfloat16};
  }
  __device__ Real operator[](int64_t i) const { return (*this)(i, 0); }
};

// This thread's share of the numbers below a count, for a range-based `for`.
struct Share {
  int64_t next;
  int64_t step;
  int64_t count;

  __device__ Share begin() const { return *this; }
  __device__ int64_t end() const { return count; }
  __device__ int64_t operator*() const { return next; }
  __device__ void operator++() { next += step; }
  __device__ bool operator!=(int64_t last) const { return next < last; }
};

__device__ inline Share in_block(int64_t count) { return {threadIdx.x, THREADS, count}; }

__device__ inline Share in_grid(int64_t count) {
  return {int64_t(blockIdx.x) * THREADS + threadIdx.x, int64_t(gridDim.x) * THREADS, count};
}

__device__ inline int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
__device__ inline int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
