// Where a step of top_k leaves k entries for each row.
//
// Constants: T (element type).
#pragma once

#include "common/arrays.cuh"
#include "common/ptx/convert.cuh"
#include "sampling/best.cuh"

// A field of Params. The last step has values and indices, and the others have entries.
struct Ranking {
  Rows<Best> entries;
  Rows<T> values;
  Rows<int32_t> indices;

  __device__ void put(int row, int place, int index, float value) const {
    if (entries) {
      Best entry;
      entry.offer(value, index);
      store_word(entries.row(row) + place, entry.bits);
    } else {
      store_word(values.row(row) + place, from_float<T>(value));
      store_word(indices.row(row) + place, index);
    }
  }

  __device__ void put(int row, int place, Best entry) const {
    put(row, place, entry.index(), entry.value());
  }
};
