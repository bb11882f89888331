// A stretch of a row, held in the registers of the threads that share the row.
//
// Constants: ROW_THREADS (threads per row: part of a warp, or the block), VECTOR (elements per
// load), THREAD_VECTORS (loads per thread and tile), IS_MATRIX (at most one leading axis).
#pragma once

#include "common/row_grid.cuh"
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

// Where a tile lies. Threads past the last row have no columns, but stay for the shuffles.
struct Place {
  RowIndex index;
  Columns columns;
  bool is_padding = false;     // the row is not read, and counts as zeros
  bool keeps_padding = false;  // nor is it written
  int expert = 0;              // in rows that are sorted by expert

  __device__ Columns to_read() const { return {columns.start, is_padding ? 0 : columns.end}; }
  __device__ Columns to_write() const { return keeps_padding ? to_read() : columns; }
};

template <typename Element>
struct Tile {
  Vector<Element, VECTOR> vectors[THREAD_VECTORS];
};

// Columns past the end read as zero. Rows that are not IS_ALIGNED to a vector go by the element.
template <bool IS_ALIGNED = true, typename Element, typename Where = Columns>
__device__ Tile<Element> load_tile(const Element* row, Where columns) {
  Tile<Element> tile = {};
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    if (!columns.has(v)) continue;
    if constexpr (IS_ALIGNED) {
      tile.vectors[v] = load<VECTOR>(row + columns[v]);
    } else {
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) tile.vectors[v][i] = load<1>(row + columns[v] + i)[0];
    }
  }
  return tile;
}

template <bool IS_ALIGNED = true, typename Element, typename Where = Columns>
__device__ void store_tile(Element* row, Where columns, const Tile<Element>& tile) {
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    if (!columns.has(v)) continue;
    if constexpr (IS_ALIGNED) {
      store(row + columns[v], tile.vectors[v]);
    } else {
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) store_word(row + columns[v] + i, tile.vectors[v][i]);
    }
  }
}

// Safe before wait_for_prior_kernel.
template <typename Element, typename Where>
__device__ void prefetch_tile(const Element* row, Where columns) {
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    if (columns.has(v)) prefetch_l2(row + columns[v]);
  }
}

template <typename To, typename Element>
__device__ Tile<To> convert_tile(const Tile<Element>& tile) {
  Tile<To> converted;
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    converted.vectors[v] = from_floats<To>(to_floats(tile.vectors[v]));
  }
  return converted;
}

// `combine(a, b)` for each pair of elements, in float and rounded once.
template <typename Element, typename Other, typename Combine>
__device__ Tile<Element> combine_tiles(const Tile<Element>& a, const Tile<Other>& b,
                                       Combine combine) {
  Tile<Element> results;
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    auto values = to_floats(a.vectors[v]);
    const auto others = to_floats(b.vectors[v]);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) values[i] = combine(values[i], others[i]);
    results.vectors[v] = from_floats<Element>(values);
  }
  return results;
}

struct TileGrid {
  RowGrid rows;
  int width;
  uint32_t row_tiles;

  // Where each block takes one tile of its rows, so that even one row spreads over many SMs.
  __device__ Place locate() const { return locate(blockIdx.x / row_tiles, blockIdx.x % row_tiles); }

  __device__ Place locate(uint32_t row_block, int tile) const {
    const uint32_t row = row_block * BLOCK_ROWS + threadIdx.x / ROW_THREADS;
    const RowIndex index = IS_MATRIX ? RowIndex{row, 0, 0} : rows.locate(row);
    return {index, {tile * TILE, row < rows.num_rows ? width : 0}};
  }
};
