// Matrices of 16 x 16, held by a warp in the layout of the tensor cores.
#pragma once

#include "common/accumulator.cuh"
#include "common/ptx/async_copy.cuh"
#include "common/tile.cuh"

using Square = Accumulator<FRAGMENT>;

__device__ inline Square widened(const Fragment& operand) {
  return Square::of([&](int entry) {
    const float2 pair = unpack_pair<T>(operand[entry / 2]);
    return entry % 2 ? pair.y : pair.x;
  });
}

// Each entry is that of 16 floats in shared memory which its column, or its row, picks.
__device__ inline Square by_column(const float* values) {
  return Square::of([&](int e) { return load<2>(values + Square::column(e & ~1))[e % 2]; });
}

__device__ inline Square by_row(const float* values) {
  return Square::of([&](int e) { return values[Square::row(e)]; });
}

// Entry by entry.
__device__ inline Square operator*(const Square& a, const Square& b) {
  return Square::of([&](int e) { return a[e] * b[e]; });
}

__device__ inline Square operator*(const Square& a, float factor) {
  return Square::of([&](int e) { return a[e] * factor; });
}

__device__ inline Square operator+(const Square& a, const Square& b) {
  return Square::of([&](int e) { return a[e] + b[e]; });
}

// A tile of T, addressed in squares.
template <int ROWS, int COLUMNS, typename Tile = SharedTile<T, ROWS, COLUMNS>>
struct SquareTile : Tile {
  static constexpr uint32_t PANEL_COLUMNS = Tile::WIDTH / sizeof(T);

  // A lane's place in a small piece, and that piece's corner. Kept apart, the corner becomes a
  // constant offset, and takes up no register.
  __device__ void* at(uint32_t row, uint32_t column, uint32_t top, uint32_t left) {
    const uint32_t byte = (left % PANEL_COLUMNS + column) * sizeof(T);
    uint8_t* in_first_rows = this->data + computed_once(Tile::swizzled(top % 8 + row, byte));
    return in_first_rows +
           int(left / PANEL_COLUMNS * Tile::PANEL_BYTES + top / 8 * 8 * Tile::WIDTH);
  }

  // The lane's address for ldmatrix, which takes a square's four quarters down first or across.
  __device__ void* quarter_row(int down, int across, bool is_down_first) {
    const int first = lane_index() & 8, second = lane_index() / 16 * 8;
    const int row = lane_index() % 8 + (is_down_first ? first : second);
    return at(row, is_down_first ? second : first, down * FRAGMENT, across * FRAGMENT);
  }

  __device__ Fragment left(int down, int across) {
    Fragment operand;
    ldmatrix(operand.elements, quarter_row(down, across, true));
    return operand;
  }

  __device__ Fragment left_transposed(int down, int across) {
    Fragment operand;
    ldmatrix_transposed(operand.elements, quarter_row(down, across, false));
    return operand;
  }

  __device__ RightFragment right(int down, int across) {
    RightFragment operand;
    ldmatrix(operand.pairs.elements, quarter_row(down, across, false));
    return operand;
  }

  __device__ RightFragment right_transposed(int down, int across) {
    RightFragment operand;
    ldmatrix_transposed(operand.pairs.elements, quarter_row(down, across, true));
    return operand;
  }

  __device__ void put(int down, int across, const Fragment& operand) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int top = down * FRAGMENT + i % 2 * 8, left = across * FRAGMENT + i / 2 * 8;
      store_word(at(Square::row(0), Square::column(0), top, left), operand[i]);
    }
  }

  // One warp calls `visit(here, in an array, row)` for each 16 bytes of WARP_SIZE rows, from this
  // square down. The array's rows lie `stride` apart.
  template <typename Element, typename Function>
  __device__ void for_runs(int down, Element* array, int64_t stride, Function visit) {
    constexpr int LANES = PANEL_COLUMNS / Tile::CHUNK, ROW_STEP = WARP_SIZE / LANES;
    const int own_row = lane_index() / LANES, own_column = lane_index() % LANES * Tile::CHUNK;
    array += own_row * stride + own_column;
#pragma unroll
    for (int row = 0; row < WARP_SIZE; row += ROW_STEP, array += ROW_STEP * stride) {
#pragma unroll
      for (int column = 0; column < COLUMNS; column += PANEL_COLUMNS) {
        visit(at(own_row, own_column, down * FRAGMENT + row, column), array + column,
              row + own_row);
      }
    }
  }

  // Rows from `count` on become zero.
  __device__ void start_copy_in(int down, const T* source, int64_t stride, int count) {
    for_runs(down, source, stride,
             [=](void* here, const T* there, int row) { cp_async(here, there, row < count); });
  }

  __device__ void copy_out(T* target, int64_t stride, int count) {
    uint4 runs[COLUMNS / Tile::CHUNK];  // all are read first, to wait only once
    int read = 0, written = 0;
    for_runs(0, target, stride,
             [&](void* here, T*, int) { runs[read++] = load_word<uint4>(here); });
    for_runs(0, target, stride, [&](void*, T* there, int row) {
      if (row < count) store_word(there, runs[written]);
      ++written;
    });
  }
};
