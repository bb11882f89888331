// Rows on their way through shared memory to a product of run_product.cuh. The copies ask for whole
// lines and take no registers, which loads of runs cannot do.
#pragma once

#include "common/ptx/async_copy.cuh"
#include "common/run_product.cuh"
#include "common/tile.cuh"

template <typename Element, int ROWS, int COLUMNS>
struct RunStage {
  static constexpr int CHUNK = CHUNK_BYTES / sizeof(Element), ROW_CHUNKS = COLUMNS / CHUNK;
  // Neighbouring rows start half a line apart, against bank conflicts.
  static constexpr int PADDING = ROW_CHUNKS % LINE_CHUNKS == 0 ? LINE_CHUNKS / 2 * CHUNK : 0;

  alignas(CHUNK_BYTES) Element rows[ROWS][COLUMNS + PADDING];

  // By the whole block, which then waits for its cp_async and synchronises. The rows lie `stride`
  // apart, and are aligned to PIECE elements. Those that are not wanted become zeros, and so do the
  // columns from `width` on.
  template <int PIECE, typename Predicate>
  __device__ void fill(const Element* first, int64_t stride, int width, Predicate is_wanted) {
    constexpr int PASS_ROWS = THREADS / ROW_CHUNKS;
    static_assert(THREADS % ROW_CHUNKS == 0);
    const int own_row = threadIdx.x / ROW_CHUNKS, column = threadIdx.x % ROW_CHUNKS * CHUNK;
    const Element* from = first + own_row * stride + column;
#pragma unroll(PIECE >= CHUNK ? ceil_div(ROWS, PASS_ROWS) : 1)
    for (int pass = 0; pass < ROWS; pass += PASS_ROWS, from += PASS_ROWS * stride) {
      const int row = pass + own_row;
      if (ROWS % PASS_ROWS != 0 && row >= ROWS) break;
      if constexpr (PIECE >= CHUNK) {
        cp_async(rows[row] + column, from, column < width && is_wanted(row));
      } else {
        store(rows[row] + column,
              load_in_pieces<CHUNK, PIECE>(from, is_wanted(row) ? width - column : 0));
      }
    }
  }

  // For the first `height` rows.
  template <int PIECE>
  __device__ void fill(const Element* first, int64_t stride, int width, int height) {
    fill<PIECE>(first, stride, width, [=](int row) { return row < height; });
  }

  template <int N = RUN>
  __device__ Vector<Element, N> run(int row, int start) const {
    return load<N>(rows[row] + start);
  }
};
