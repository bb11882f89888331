// A grouped GEMM: runs of rows, each with a matrix of its own (ops/linear/problem.py).
//
// Only the device knows how long the runs are. An earlier kernel (moe/tile_list.cuh) cuts them
// into tiles and lists those, and a GEMM takes its rows from that list. If GATHERS, the result's
// rows are in groups but those of x lie anywhere.
#pragma once

#include "common/vector.cuh"

struct RowTile {
  int weight_batch;
  int batch;
  int first_token;
  int tokens;  // 0 in an entry that is not in use
};

struct Groups {
  const int* tiles;      // four for each RowTile, those in use first
  const int* num_tiles;  // that are in use
  int* num_drawn;        // a counter that starts at 0, for a GEMM whose blocks draw their work
  const int* sources;    // if the rows are gathered, the row of x behind each row of the result

  __device__ RowTile tile(uint32_t index) const {
    const auto fields = load<4>(tiles + 4 * int64_t(index));
    return {fields[0], fields[1], fields[2], fields[3]};
  }

  __device__ int source(int row) const { return load_word<int>(sources + row); }
};
