// The portable kernel's tiles in shared memory: how they are filled, and read as mma fragments.
//
// 8-bit keys and values stay 8-bit there, and widen in registers. That puts the even columns of
// every 16 before the odd ones, so q is stored in the same order and results are put back.
#pragma once

#include "common/codes.cuh"
#include "common/ptx/async_copy.cuh"
#include "common/ptx/mma.cuh"
#include "common/vector.cuh"

constexpr int CHUNK_BYTES = 16;
constexpr int LINE_CHUNKS = 8;  // a line spans all banks
constexpr int FRAGMENT = 16;    // rows and columns of one mma operand

// The even or the odd ones of four codes.
template <typename As, typename Code>
__device__ uint32_t widen(uint32_t codes, int odd) {
  if constexpr (is_same<As, float16> && is_same<Code, float8_e4m3fn> && HAS_FP8_INSTRUCTIONS) {
    return decode_pair<As, Code>(__byte_perm(codes, 0, 0x3120), odd);
  } else {
    return decode_apart<As, Code, false>(codes, odd);
  }
}

// The even or the odd ones of eight elements, as T.
template <typename Source>
__device__ Vector<T, 4> every_other(const Vector<Source, 8>& run, int odd) {
  Vector<T, 4> half;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if constexpr (sizeof(Source) == 1) {
      half.pairs[i] = decode_apart<T, Source>(run.pairs[i], odd);
    } else {
      half.pairs[i] = __byte_perm(run.pairs[2 * i], run.pairs[2 * i + 1], odd ? 0x7632 : 0x5410);
    }
  }
  return half;
}

// Rows take whole lines. A line's chunks are permuted by its row, which keeps ldmatrix free of
// bank conflicts.
template <typename Element, int ROWS, int COLUMNS>
struct SharedTile {
  static constexpr int CHUNK = CHUNK_BYTES / sizeof(Element);
  static constexpr int CHUNKS = COLUMNS / CHUNK;
  static_assert(COLUMNS % FRAGMENT == 0);

  alignas(128) Element rows[ROWS][ceil_div(CHUNKS, LINE_CHUNKS) * LINE_CHUNKS][CHUNK];

  __device__ Element* at(int row, uint32_t column) {
    return rows[row][column / CHUNK ^ row % LINE_CHUNKS] + column % CHUNK;
  }

  // The 16 x 16 elements from here: matrix m is at row 8 * (m % 2) and column 8 * (m / 2).
  template <typename As, bool TRANSPOSED>
  __device__ void read(uint32_t (&matrices)[4], uint32_t first_row, uint32_t first_column) {
    const uint32_t lane = threadIdx.x % WARP_SIZE, row = first_row + lane % FRAGMENT;
    const Element* address = at(row, first_column + lane / FRAGMENT * CHUNK % FRAGMENT);
    if constexpr (sizeof(Element) == 2) {
      TRANSPOSED ? ldmatrix_transposed(matrices, address) : ldmatrix(matrices, address);
    } else {
      uint32_t bytes[2];
      TRANSPOSED ? ldmatrix_transposed(bytes, address) : ldmatrix(bytes, address);
#pragma unroll
      for (int m = 0; m < 4; ++m) matrices[m] = widen<As, Element>(bytes[m % 2], m / 2);
    }
  }

  // LINE_CHUNKS adjacent threads copy a row of WIDTH elements, VECTOR at a time. What lies past
  // WIDTH becomes zero, and so does a row that is not wanted.
  template <int WIDTH, int VECTOR, bool IS_READ_ONCE = false>
  __device__ void copy_row(int row, const Element* source, bool is_wanted) {
    constexpr int STEP = LINE_CHUNKS * VECTOR, BYTES = VECTOR * sizeof(Element);
#pragma unroll(BYTES == CHUNK_BYTES ? 8 : 1)
    for (int start = 0; start < COLUMNS; start += STEP) {
      const int column = start + threadIdx.x % LINE_CHUNKS * VECTOR;
      if (COLUMNS % STEP != 0 && column >= COLUMNS) break;
      const bool is_read = is_wanted && (WIDTH == COLUMNS || column < WIDTH);
      if constexpr (IS_READ_ONCE && BYTES == CHUNK_BYTES) {
        cp_async_streaming(at(row, column), source + column, is_read);
      } else if constexpr (BYTES >= 4) {
        cp_async<BYTES>(at(row, column), source + column, is_read);
      } else {
        store(at(row, column), is_read ? load<VECTOR>(source + column) : Vector<Element, VECTOR>{});
      }
    }
  }

  // Like copy_row, but at once, from 16-bit floats or codes, and in the order that codes widen to.
  template <int WIDTH, int VECTOR, typename Source>
  __device__ void copy_row_as_widened(int row, const Source* source, bool is_wanted) {
    constexpr int RUN = FRAGMENT / 2;
#pragma unroll
    for (int start = 0; start < COLUMNS; start += LINE_CHUNKS * RUN) {
      const int column = start + threadIdx.x % LINE_CHUNKS * RUN;
      if (column >= COLUMNS) break;
      Vector<Source, RUN> run = {};
      if (is_wanted && column < WIDTH) run = load_in_pieces<RUN, VECTOR>(source + column);
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const int place = column / FRAGMENT * FRAGMENT + column % FRAGMENT / 2 + odd * RUN;
        store(at(row, place), every_other(run, odd));
      }
    }
  }
};
