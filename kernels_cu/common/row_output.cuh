// Where the tiles of a row kernel go: here, into an array of T. To quantize them instead,
// ops/quant/output.py puts another file with an `Output` in this one's place.
#pragma once

#include "common/row_tile.cuh"

struct Output {
  Rows<T> y;

  // Every thread of the block must call it.
  __device__ void write(const Place& place, const Tile<T>& tile) const {
    store_tile(place.index.in(y), place.to_write(), tile);
  }
};
