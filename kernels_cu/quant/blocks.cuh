// Finds the block that an element of a quantized array belongs to, and what is stored per block.
//
// A block spans BLOCK_WIDTH columns (0: all), BLOCK_HEIGHT indices of one leading axis, and one
// index or all of each other axis. ops/quant/blocks.py turns the latter into strides.
#pragma once

#include "common/codes.cuh"
#include "common/row_tile.cuh"

// The most adjacent elements of a vector that always lie in one block.
constexpr int SPAN = BLOCK_WIDTH % VECTOR == 0 ? VECTOR : BLOCK_WIDTH & -BLOCK_WIDTH;
constexpr int SPANS = VECTOR / SPAN;

struct Block {
  RowIndex index;
  uint32_t row;
  uint32_t column;
  bool starts_here;  // whether it was found from its first element
};

struct Blocks {
  RowCounter counted;  // along the axis of BLOCK_HEIGHT
  RowCounter spanned;  // along the axes that a block spans whole

  __device__ Block locate(RowIndex index, uint32_t column) const {
    constexpr uint32_t WIDTH = BLOCK_WIDTH ? BLOCK_WIDTH : 1u << 31;
    const uint32_t row = counted[index];
    const bool is_first = (column % WIDTH | row % BLOCK_HEIGHT | spanned[index]) == 0;
    return {index, row / BLOCK_HEIGHT, column / WIDTH, is_first};
  }
};

// An array with an entry per block, or a number that stands for all of them.
template <typename Element>
struct PerBlock {
  Rows<Element> rows;
  int64_t row_stride;  // in the tiled layouts, both are from tile to tile
  int64_t column_stride;
  float number;

  template <ScaleLayout KIND = ScaleLayout::plain>
  __device__ Element* at(const Block& block) const {
    const uint32_t row = block.row, column = block.column;
    Element* matrix = block.index.in(rows);
    if constexpr (KIND == ScaleLayout::plain || KIND == ScaleLayout::transposed) {
      return matrix + row * row_stride + column * column_stride;
    }
    matrix += column / 4 * column_stride + column % 4;
    if constexpr (KIND == ScaleLayout::swizzled_128x4) {
      return matrix + row / 128 * row_stride + row % 32 * 16 + row % 128 / 32 * 4;
    }
    return matrix + row / 8 * row_stride + row % 8 * 4;
  }

  template <ScaleLayout KIND = ScaleLayout::plain>
  __device__ float read(const Block& block, int64_t offset = 0) const {
    return rows ? to_float(load<1>(at<KIND>(block) + offset)[0]) : number;
  }
};
