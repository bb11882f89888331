// The layout of shared memory that wgmma and TMA know, and that suits ldmatrix too.
#pragma once

#include "common/types.cuh"

// Operands lie in shared memory in panels: rows of SWIZZLE bytes (32, 64 or 128) without gaps,
// aligned to eight rows, with each row's 16-byte chunks permuted as TMA does it.
// This gives the place of a row's byte within its panel.
template <int SWIZZLE = 128>
__device__ constexpr uint32_t swizzled_offset(uint32_t row, uint32_t byte) {
  return row * SWIZZLE + (byte ^ (row * SWIZZLE / 128 % (SWIZZLE / 16) * 16));
}
