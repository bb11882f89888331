// A stretch of a row, held in the registers of the threads that share the row.
//
// Constants: ROW_THREADS (threads per row: part of a warp, or the block), VECTOR (elements per
// load), THREAD_VECTORS (loads per thread and tile).
#pragma once

#include "common/vector.cuh"

constexpr int BLOCK_ROWS = THREADS / ROW_THREADS;
constexpr int TILE = ROW_THREADS * THREAD_VECTORS * VECTOR;
static_assert(ROW_THREADS <= WARP_SIZE || BLOCK_ROWS == 1);

// One thread's part of the tile that begins at column `start`, in rows that end at `end`.
struct Columns {
  int start;
  int end;

  __device__ int operator[](int v) const {
    return start + (v * ROW_THREADS + threadIdx.x % ROW_THREADS) * VECTOR;
  }
  __device__ bool has(int v) const { return (*this)[v] < end; }
};

template <typename Element>
struct Tile {
  Vector<Element, VECTOR> vectors[THREAD_VECTORS];
};

// Columns past the end read as zero.
template <typename Element>
__device__ Tile<Element> load_tile(const Element* row, Columns columns) {
  Tile<Element> tile = {};
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    if (columns.has(v)) tile.vectors[v] = load<VECTOR>(row + columns[v]);
  }
  return tile;
}

template <typename Element>
__device__ void store_tile(Element* row, Columns columns, const Tile<Element>& tile) {
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    if (columns.has(v)) store(row + columns[v], tile.vectors[v]);
  }
}
