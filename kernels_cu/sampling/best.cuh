// The largest of some floats and where it stands. Of equal ones, the first.
#pragma once

#include "common/float_key.cuh"

struct Best {
  uint64_t bits = 0;  // the better has the greater

  __device__ void offer(float value, int index) {
    bits = max(bits, uint64_t(to_key(value)) << 32 | ~uint32_t(index));
  }
  __device__ float value() const { return from_key(bits >> 32); }
  __device__ int index() const { return ~uint32_t(bits); }
};
