// Ragged arrays: segment i holds the items from starts[i] up to starts[i + 1].
#pragma once

#include "common/arrays.cuh"

// The last of `count` segments that starts at or before an item, or else the first.
template <typename Starts>
__device__ int segment_of(const Starts& starts, int count, int64_t item) {
  int first = 0;
  for (; count > 1; count -= count / 2) {
    if (starts[first + count / 2] <= item) first += count / 2;
  }
  return first;
}
