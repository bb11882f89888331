// Fields of Params that are filled from one Python value: an array, a number or None.
#pragma once

#include "common/ptx/convert.cuh"
#include "common/ptx/memory.cuh"

// An array whose last axis is contiguous and whose other strides are free. None gives a null one.
template <typename Element>
struct Rows {
  Element* data;
  int64_t strides[4];

  __device__ explicit operator bool() const { return data != nullptr; }

  // The start of the row at these indices along the leading axes.
  __device__ Element* row(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    return data + i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3];
  }
};

struct PendingInteger {
  int32_t low, high;
  bool wide;

  __device__ int64_t get() const { return wide ? int64_t(high) << 32 | uint32_t(low) : low; }
};

// An int32 or int64 array of at most one axis, or an int. One value stands for every index.
struct Integers {
  const void* data;
  int64_t stride;
  int64_t value;
  bool wide;

  __device__ int64_t operator[](int64_t index) const {
    if (data == nullptr) return value;
    if (wide) return load_word<int64_t>(static_cast<const int64_t*>(data) + index * stride);
    return load_word<int32_t>(static_cast<const int32_t*>(data) + index * stride);
  }

  // `[]` waits for its load, to extend the sign. This waits only in `get`. It needs an array.
  __device__ PendingInteger fetch(int64_t index, bool is_wanted = true) const {
    const int32_t* words = static_cast<const int32_t*>(data) + (wide ? 2 : 1) * index * stride;
    return {is_wanted ? load_word<int32_t>(words) : 0,
            is_wanted && wide ? load_word<int32_t>(words + 1) : 0, wide};
  }
};

// An array of any float dtype and at most one axis, or a number. One value stands for every index.
struct Floats {
  static constexpr int FLOAT16 = 0, BFLOAT16 = 1, FLOAT32 = 2;  // or else float64

  const void* data;
  int64_t stride;  // in bytes
  float value;
  int dtype;

  __device__ float operator[](int64_t index) const {
    if (data == nullptr) return value;
    const void* entry = static_cast<const uint8_t*>(data) + index * stride;
    if (__builtin_expect(dtype == FLOAT32, true)) return load_word<float>(entry);
    if (dtype > FLOAT32) return load_word<double>(entry);
    const uint16_t bits = load_word<uint16_t>(entry);
    return dtype == FLOAT16 ? to_float(float16{bits}) : to_float(bfloat16{bits});
  }
};
