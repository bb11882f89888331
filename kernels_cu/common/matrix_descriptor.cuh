// How wgmma is told where an operand lies in shared memory.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-shared-memory-layout-matrix-descriptor
#pragma once

#include "common/ptx/memory.cuh"
#include "common/tile.cuh"

constexpr int WGMMA_M = 64;
constexpr int WGMMA_K_BYTES = 32;

struct MatrixDescriptor {
  uint32_t low, high;

  // So many bytes further on: whole groups of eight rows, or steps of WGMMA_K_BYTES along a row.
  __device__ MatrixDescriptor operator+(uint32_t bytes) const { return {low + bytes / 16, high}; }
  __device__ uint64_t bits() const { return uint64_t(high) << 32 | low; }
};

// A SharedTile as an operand, a step at a time. Its rows run along K, and a step is WGMMA_K_BYTES
// of each; or if IS_TRANSPOSED, as attention's V is, a step is 16 rows, of 16-bit types only.
template <typename Tile, bool IS_TRANSPOSED = false>
struct TileOperand {
  MatrixDescriptor first;

  __device__ explicit TileOperand(const Tile& tile, int first_row = 0, int first_panel = 0) {
    constexpr uint32_t MODE = Tile::WIDTH == 128 ? 1 : Tile::WIDTH == 64 ? 2 : 3;
    constexpr uint32_t PANEL_STRIDE = IS_TRANSPOSED ? Tile::PANEL_BYTES : CHUNK_BYTES;
    const uint8_t* corner = tile.data + first_panel * Tile::PANEL_BYTES + first_row * Tile::WIDTH;
    const uint32_t start = shared_address(corner) & 0x3FFFF;
    first = {start / 16 | PANEL_STRIDE / 16 << 16, 8 * Tile::WIDTH / 16 | MODE << 30};
  }

  __device__ TileOperand from_row(int row) const {
    TileOperand rest = *this;
    rest.first = first + row * Tile::WIDTH;
    return rest;
  }

  __device__ MatrixDescriptor operator[](int step) const {
    return first +
           (IS_TRANSPOSED ? 16 * step * Tile::WIDTH : Tile::along_row(step * WGMMA_K_BYTES));
  }
};
