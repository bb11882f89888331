// How attention numbers its rows, and where their results go.
//
// The query heads that share a KV head (a group) are stacked, so that one tile of keys serves them
// all: row = token * group size + head within the group.
//
// Constants: T (the result's element type), VALUE_DIM, OUT_VECTOR (elements per store).
#pragma once

#include "attention/merge.cuh"
#include "common/arrays.cuh"
#include "common/divisor.cuh"

// Consecutive rows of one request.
struct QueryTile {
  int request;
  int first_row;
  int num_rows;
};

struct RowPlace {
  int request;
  int token;  // along q's token axis
  int head;

  template <typename Element>
  __device__ Element* in(const Rows<Element>& array) const {
    return array.row(uint32_t(request), uint32_t(token), uint32_t(head));
  }
};

struct Output {
  Rows<T> out;      // [request, token, head, VALUE_DIM]; packed requests have a stride of 0
  Rows<float> lse;  // [request, token, head, 1], or null
  IndexDivisor group;

  __device__ RowPlace place(const QueryTile& tile, int kv_head, int row_in_tile) const {
    const int row = tile.first_row + row_in_tile;
    return {tile.request, group.quotient(row), kv_head * group.value + group.remainder(row)};
  }

  template <int N>
  __device__ void write(RowPlace row, int column, const State<N>& state) const {
    const auto values = from_floats<T>(state.values);
    store_in_pieces<OUT_VECTOR>(row.in(out) + column, values);
    if (lse && column == 0) store_word(row.in(lse), state.lse);
  }
};
