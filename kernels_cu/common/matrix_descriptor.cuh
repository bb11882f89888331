// How wgmma is told where an operand lies in shared memory.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-shared-memory-layout-matrix-descriptor
#pragma once

#include "common/ptx/memory.cuh"
#include "common/swizzle.cuh"

constexpr int WGMMA_M = 64;
constexpr int WGMMA_K_BYTES = 32;

struct MatrixDescriptor {
  uint32_t low, high;

  // So many bytes further on: whole groups of eight rows, or steps of WGMMA_K_BYTES along a row.
  __device__ MatrixDescriptor operator+(uint32_t bytes) const { return {low + bytes / 16, high}; }
  __device__ uint64_t bits() const { return uint64_t(high) << 32 | low; }
};

// An operand whose rows run along M or N, such as attention's V; 16-bit types only. One wgmma reads
// 16 rows, from as many panels, `panel_bytes` apart, as its width needs.
template <int SWIZZLE = 128>
__device__ MatrixDescriptor mn_major(const void* panel, uint32_t panel_bytes) {
  static_assert(SWIZZLE == 32 || SWIZZLE == 64 || SWIZZLE == 128);
  constexpr uint32_t MODE = SWIZZLE == 128 ? 1 : SWIZZLE == 64 ? 2 : 3;
  constexpr uint32_t EIGHT_ROWS_BYTES = 8 * SWIZZLE;
  const uint32_t start = shared_address(panel) & 0x3FFFF;
  return {start / 16 | panel_bytes / 16 << 16, EIGHT_ROWS_BYTES / 16 | MODE << 30};
}

// An operand whose rows run along K. One wgmma reads WGMMA_K_BYTES of each row, so of one panel.
template <int SWIZZLE = 128>
__device__ MatrixDescriptor k_major(const void* panel) {
  return mn_major<SWIZZLE>(panel, 16);
}
