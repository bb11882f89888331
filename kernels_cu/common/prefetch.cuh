// Asks L2 for a row ahead of its use.
#pragma once

#include "common/ptx/memory.cuh"

// Line by line, for lanes that each have a row: they would take turns at prefetches of whole rows.
template <int ELEMENTS, typename Element>
__device__ void prefetch_row(const Element* row, bool exists = true) {
  constexpr int LINE_BYTES = 128;
#pragma unroll
  for (int i = 0; i < ELEMENTS; i += LINE_BYTES / sizeof(Element)) {
    if (exists) prefetch_l2(row + i);
  }
}
