// How attention numbers its rows, and where their results go.
//
// GQA packing: the query heads that share a KV head (a group) are stacked, so that one tile of keys
// serves them all: row = token * group size + head within the group.
//
// Constants: T (the result's element type), Out (what is stored: T, its FP8 codes, or float for a
// part that is yet to be merged), VALUE_DIM, OUT_VECTOR (elements per store).
#pragma once

#include "attention/merge.cuh"
#include "common/arrays.cuh"
#include "common/divisor.cuh"
#include "common/scaling.cuh"

constexpr bool QUANTIZES = sizeof(Out) == 1;
constexpr bool WRITES_PART = is_same<Out, float>;

constexpr int RESULT_COLUMNS = 4;  // that a thread merges and writes at once
constexpr int PART_COLUMNS = ceil_div(VALUE_DIM, RESULT_COLUMNS) * RESULT_COLUMNS;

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
  Rows<Out> out;    // [request, token, head, VALUE_DIM]; packed requests have a stride of 0
  Rows<float> lse;  // [request, token, head, 1], or null; a part has its Mass there
  Floats quant_scale;
  float* scale;  // of the codes
  IndexDivisor group;

  __device__ RowPlace place(const QueryTile& tile, int kv_head, int row_in_tile) const {
    const int row = tile.first_row + row_in_tile;
    return {tile.request, group.quotient(row), kv_head * group.value + group.remainder(row)};
  }

  __device__ float step() const { return clamp_scale(quant_scale[0]); }

  // What is stored for these results: themselves, or the codes that `quantize` would give.
  template <int N>
  __device__ auto stored(const Vector<T, N>& results) const {
    if constexpr (QUANTIZES) {
      const Divisor divisor = Divisor::of(step());
      auto steps = to_floats(results);
#pragma unroll
      for (float& x : steps.elements) x = divisor.divide(x);
      return encode<Out>(steps);
    } else {
      return results;
    }
  }

  __device__ void write_mass(RowPlace row, Mass mass) const {
    if (WRITES_PART) return store_word(row.in(lse), mass);
    if (lse) store_word(row.in(lse), mass.lse());
  }

  template <int N>
  __device__ void write(RowPlace row, int column, const State<N>& state) const {
    if constexpr (WRITES_PART) {
      write_columns(row, column, state.values);
    } else {
      write_columns(row, column, stored(from_floats<T>(state.values)));
    }
    if (column == 0) write_mass(row, state.mass);
  }

  // Leaves out those past the row's end.
  template <typename Element, int N>
  __device__ void write_columns(RowPlace row, int column, const Vector<Element, N>& values) const {
    Element* first = reinterpret_cast<Element*>(row.in(out) + column);
    store_in_pieces<OUT_VECTOR>(first, values, VALUE_DIM % N == 0 ? N : VALUE_DIM - column);
  }
};
