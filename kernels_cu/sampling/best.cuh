// The largest of some floats and where it stands. Of equal ones, the first.
#pragma once

#include "common/float_key.cuh"

struct Best {
  uint64_t bits = 0;  // the better has the greater

  __device__ void offer(float value, int index) {
    bits = max(bits, uint64_t(to_key(value)) << 32 | ~uint32_t(index));
  }

  // The best of all lanes'. The whole warp must call it.
  __device__ Best over_warp() const {
    const uint32_t own_high = bits >> 32, high = __reduce_max_sync(FULL_WARP, own_high);
    const uint32_t low = __reduce_max_sync(FULL_WARP, own_high == high ? uint32_t(bits) : 0u);
    return {uint64_t(high) << 32 | low};
  }

  __device__ float value() const { return from_key(bits >> 32); }
  __device__ int index() const { return ~uint32_t(bits); }
};
