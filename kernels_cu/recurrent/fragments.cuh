// Matrices of 16 x 16, held by a warp in the layout of the tensor cores.
#pragma once

#include "common/ptx/async_copy.cuh"
#include "common/ptx/mma.cuh"
#include "common/swizzle.cuh"
#include "common/vector.cuh"
#include "common/warp.cuh"

constexpr int SIDE = 16;

// In 16-bit floats, to be multiplied. Pair i holds the entries 2 i and 2 i + 1 of a Square.
using Operand = Vector<uint32_t, 4>;

// The same, in the order of registers that the right side of a product takes. Converting costs
// moves, unless the Operand has no other use.
struct RightOperand {
  Vector<uint32_t, 4> pairs;

  RightOperand() = default;
  __device__ RightOperand(const Operand& left) {
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = left[i % 2 * 2 + i / 2];
  }
};

// In float. A lane has ENTRIES of them.
struct Square {
  static constexpr int ENTRIES = 8;

  float halves[2][4] = {};

  __device__ static int row(int entry) { return lane_index() / 4 + entry / 2 % 2 * 8; }
  __device__ static int column(int entry) {
    return lane_index() % 4 * 2 + entry % 2 + entry / 4 * 8;
  }

  __device__ float& operator[](int entry) { return halves[entry / 4][entry % 4]; }
  __device__ float operator[](int entry) const { return halves[entry / 4][entry % 4]; }

  template <typename Function>
  __device__ static Square of(Function value_of_entry) {
    Square square;
#pragma unroll
    for (int entry = 0; entry < ENTRIES; ++entry) square[entry] = value_of_entry(entry);
    return square;
  }

  template <typename As = T>
  __device__ Operand rounded() const {
    Operand operand;
#pragma unroll
    for (int i = 0; i < 4; ++i) operand[i] = pack_pair<As>((*this)[2 * i], (*this)[2 * i + 1]);
    return operand;
  }

  // Adds A B^T.
  template <typename As = T>
  __device__ Square& add_product(const Operand& a, const RightOperand& b) {
    mma_m16n8k16<As>(halves[0], a.elements, b.pairs[0], b.pairs[1]);
    mma_m16n8k16<As>(halves[1], a.elements, b.pairs[2], b.pairs[3]);
    return *this;
  }
};

__device__ inline Square widened(const Operand& operand) {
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

// Rows of T in shared memory, in the panels of common/swizzle.cuh, and addressed in squares.
template <uint32_t ROWS, uint32_t COLUMNS>
struct Panels {
  static constexpr int RUN = 16 / sizeof(T);
  static constexpr uint32_t WIDTH = COLUMNS % 64 == 0 ? 64 : COLUMNS % 32 == 0 ? 32 : SIDE;
  static constexpr int SWIZZLE = WIDTH * sizeof(T), PANEL_BYTES = ROWS * SWIZZLE;

  alignas(8 * SWIZZLE) uint8_t panels[COLUMNS / WIDTH * PANEL_BYTES];

  // A lane's place in a small piece, and that piece's corner. Kept apart, the corner becomes a
  // constant offset, and takes up no register.
  __device__ void* at(uint32_t row, uint32_t column, uint32_t top, uint32_t left) {
    const uint32_t byte = (left % WIDTH + column) * sizeof(T);
    uint8_t* in_first_rows = panels + computed_once(swizzled_offset<SWIZZLE>(top % 8 + row, byte));
    return in_first_rows + int(left / WIDTH * PANEL_BYTES + top / 8 * 8 * SWIZZLE);
  }

  // The lane's address for ldmatrix, which takes a square's four quarters down first or across.
  __device__ void* quarter_row(int down, int across, bool is_down_first) {
    const int first = lane_index() & 8, second = lane_index() / 16 * 8;
    const int row = lane_index() % 8 + (is_down_first ? first : second);
    return at(row, is_down_first ? second : first, down * SIDE, across * SIDE);
  }

  __device__ Operand left(int down, int across) {
    Operand operand;
    ldmatrix(operand.elements, quarter_row(down, across, true));
    return operand;
  }

  __device__ Operand left_transposed(int down, int across) {
    Operand operand;
    ldmatrix_transposed(operand.elements, quarter_row(down, across, false));
    return operand;
  }

  __device__ RightOperand right(int down, int across) {
    RightOperand operand;
    ldmatrix(operand.pairs.elements, quarter_row(down, across, false));
    return operand;
  }

  __device__ RightOperand right_transposed(int down, int across) {
    RightOperand operand;
    ldmatrix_transposed(operand.pairs.elements, quarter_row(down, across, true));
    return operand;
  }

  __device__ void put(int down, int across, const Operand& operand) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int top = down * SIDE + i % 2 * 8, left = across * SIDE + i / 2 * 8;
      store_word(at(Square::row(0), Square::column(0), top, left), operand[i]);
    }
  }

  // One warp calls `visit(here, in an array, row)` for each 16 bytes of WARP_SIZE rows, from this
  // square down. The array's rows lie `stride` apart.
  template <typename Element, typename Function>
  __device__ void for_runs(int down, Element* array, int64_t stride, Function visit) {
    constexpr int ROW_LANES = WIDTH / RUN, ROW_STEP = WARP_SIZE / ROW_LANES;
    const int own_row = lane_index() / ROW_LANES, own_column = lane_index() % ROW_LANES * RUN;
    array += own_row * stride + own_column;
#pragma unroll
    for (int row = 0; row < WARP_SIZE; row += ROW_STEP, array += ROW_STEP * stride) {
#pragma unroll
      for (int column = 0; column < COLUMNS; column += WIDTH) {
        visit(at(own_row, own_column, down * SIDE + row, column), array + column, row + own_row);
      }
    }
  }

  // Rows from `count` on become zero.
  __device__ void start_copy_in(int down, const T* source, int64_t stride, int count) {
    for_runs(down, source, stride,
             [=](void* here, const T* there, int row) { cp_async(here, there, row < count); });
  }

  __device__ void copy_out(T* target, int64_t stride, int count) {
    uint4 runs[COLUMNS / RUN];  // all are read first, to wait only once
    int read = 0, written = 0;
    for_runs(0, target, stride,
             [&](void* here, T*, int) { runs[read++] = load_word<uint4>(here); });
    for_runs(0, target, stride, [&](void*, T* there, int row) {
      if (row < count) store_word(there, runs[written]);
      ++written;
    });
  }
};
