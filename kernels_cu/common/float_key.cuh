// Floats as unsigned integers, to select among by bits or by integer reductions.
#pragma once

#include "common/types.cuh"

// Keys are ordered like the floats they stand for. Both zeros have one key.
__device__ inline uint32_t to_key(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ inline float from_key(uint32_t key) {
  return __uint_as_float(key >> 31 ? key & 0x7FFFFFFF : ~key);
}
