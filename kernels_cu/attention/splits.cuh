// Split-KV (flash-decoding): scratch for query tiles whose keys several blocks share.
// merge_splits.cu joins their parts.
#pragma once

#include "attention/rows.cuh"

// A tile's parts lie in consecutive slots. With no parts, the record is unused. A tile with
// many parts has many copies of its record, whose blocks share the merging.
struct SplitTile {
  QueryTile tile;
  int first_slot;
  int num_parts;
  int copy;
  int num_copies;
};

struct Splits {
  SplitTile* records;  // the attention kernel, or one before it, writes every record
  Rows<float> values;  // [slot, kv_head, row in tile, PART_COLUMNS]
  Rows<float> masses;  // [slot, kv_head, row in tile, 2]

  template <int N>
  __device__ State<N> read(uint32_t slot, uint32_t kv_head, uint32_t row, int column) const {
    return {load<N>(values.row(slot, kv_head, row) + column),
            load_word<Mass>(masses.row(slot, kv_head, row))};
  }

  template <int N>
  __device__ void write(uint32_t slot, uint32_t kv_head, uint32_t row, int column,
                        const State<N>& state) const {
    store(values.row(slot, kv_head, row) + column, state.values);
    if (column == 0) store_word(masses.row(slot, kv_head, row), state.mass);
  }
};
