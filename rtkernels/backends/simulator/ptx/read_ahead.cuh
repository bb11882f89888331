// The host version of kernels_cu/common/ptx/read_ahead.cuh.
#pragma once

#include "common/ptx/memory.cuh"

inline uint4 load_reading_ahead(const void* address, CALL_SITE) {
  return load_word<uint4>(address, site);
}
