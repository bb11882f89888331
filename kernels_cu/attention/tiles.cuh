// The portable kernel's tiles in shared memory: how they are filled, and read as mma fragments.
//
// Quantized keys and values stay codes there, and widen in registers. That reorders the channels of
// each chunk (`widened_column`), so q is stored in the same order and results are put back.
#pragma once

#include "common/accumulator.cuh"
#include "common/codes.cuh"
#include "common/ptx/async_copy.cuh"
#include "common/tile.cuh"

// ldmatrix moves units of 16 bits, and a chunk has eight.
template <typename Element>
constexpr int PACKING = is_same<Element, int4_t> || is_same<Element, float4_e2m1> ? 2 : 1;
constexpr int UNIT_CODES = 2 * PACKING<Cached>;
constexpr int CHUNK_CODES = 8 * UNIT_CODES;

// Of each chunk, the units' first codes come first, then their second ones, and so on.
__device__ constexpr uint32_t widened_column(uint32_t channel) {
  const uint32_t inside = channel % CHUNK_CODES;
  return channel - inside + inside % UNIT_CODES * 8 + inside / UNIT_CODES;
}

// The channel of a unit's code, where `block` counts blocks of eight widened columns.
__device__ constexpr int channel_of(int block, int unit) {
  return block / UNIT_CODES * CHUNK_CODES + unit * UNIT_CODES + block % UNIT_CODES;
}

// What a widened e2m1 code counts in. It keeps its exponent's bias, and even so its product with an
// e4m3 scale is exact in float16.
constexpr float NVFP4_UNIT = 0x1p14f;

// Code `index` of both units of a word.
template <typename As, typename Code>
__device__ uint32_t widen(uint32_t codes, int index) {
  if constexpr (is_same<Code, float4_e2m1>) {
    // The upper bytes of four float16: a sign, then after three zeros the code's other bits.
    const uint32_t signs = index % 2 ? codes : codes << 4,
                   others = index % 2 ? codes >> 3 : codes << 1;
    const uint32_t bytes = mask_and_flip(signs, 0x80808080, others & 0x0E0E0E0E);
    return __byte_perm(bytes, 0, index / 2 ? 0x3414 : 0x2404);
  } else if constexpr (is_same<Code, int4_t> && is_same<As, float16>) {
    if (index % 2 == 0) return decode_apart<As, Code>(codes, index);
    // An upper code needs no shift: after 1024, it counts in sixteens.
    const uint32_t biased = mask_and_flip(codes >> index / 2 * 8, 0x00F000F0, 0x64806480);
    return fma_pair<As>(biased, codes::powers_of_two<As>(-4), 0xD480D480);  // less 72
  } else if constexpr (is_same<Code, float8_e4m3fn> && HAS_FP8_INSTRUCTIONS) {
    return widen_pair<As, Code>(__byte_perm(codes, 0, 0x3120), index);
  } else {
    return decode_apart<As, Code>(codes, index);
  }
}

// How a row of WIDTH elements lies in a tile's COLUMNS: at their start, or in PARTS that each start
// an equal share of them. The other columns hold zeros.
template <int WIDTH, int COLUMNS, int PARTS>
struct RowInTile {
  static constexpr uint32_t SHARE = COLUMNS / PARTS, PART = WIDTH / PARTS;

  __device__ static int inside(uint32_t column) { return PARTS == 1 ? column : column % SHARE; }

  // How many of the row's elements follow each other from a column on; 0 or less if it has none.
  __device__ static int count(int column) {
    return WIDTH == COLUMNS ? WIDTH : int(PART) - inside(column);
  }

  __device__ static int element(uint32_t column) {
    return PARTS == 1 || WIDTH == COLUMNS ? column : column / SHARE * PART + inside(column);
  }
};

// Every UNIT_CODES-th of eight elements from `first` on, as T.
template <typename Source>
__device__ auto one_of_each_unit(const Vector<Source, 8>& run, int first) {
  static_assert(sizeof(Source) == 2 || UNIT_CODES == 2);
  Vector<T, 8 / UNIT_CODES> picked;
#pragma unroll
  for (int i = 0; i < 4 / UNIT_CODES; ++i) {
    if constexpr (sizeof(Source) == 1) {
      picked.pairs[i] = decode_apart<T, Source>(run.pairs[i], first);
    } else {
      const uint32_t* words = run.pairs + UNIT_CODES * i + first / 2;
      picked.pairs[i] = __byte_perm(words[0], words[UNIT_CODES / 2], first % 2 ? 0x7632 : 0x5410);
    }
  }
  return picked;
}

// An Element of four bits is a byte with two columns.
template <typename Element, int ROWS, int COLUMNS>
using HeadTile = SharedTile<Element, ROWS, COLUMNS / PACKING<Element>, Swizzle::rows>;

// The 16 x 16 elements from here: matrix m is at row 8 * (m % 2) and column 8 * (m / 2). Codes that
// are read as they are come in twice the columns.
template <typename As, bool TRANSPOSED = false, typename Tile>
__device__ Fragment read_fragment(Tile& tile, uint32_t first_row, uint32_t first_column) {
  using Element = typename Tile::Element;
  const uint32_t lane = threadIdx.x % WARP_SIZE, row = first_row + lane % FRAGMENT;
  Fragment matrices;
  if constexpr (sizeof(Element) == sizeof(As)) {
    const Element* start = tile.at(row, first_column + lane / FRAGMENT * Tile::CHUNK);
    TRANSPOSED ? ldmatrix_transposed(matrices.elements, start) : ldmatrix(matrices.elements, start);
  } else {
    const Element* start = tile.at(row, first_column / CHUNK_CODES * Tile::CHUNK);
    const int first_code = first_column % CHUNK_CODES / 8;
    uint32_t bytes[2];
    TRANSPOSED ? ldmatrix_transposed(bytes, start) : ldmatrix(bytes, start);
#pragma unroll
    for (int m = 0; m < 4; ++m) matrices[m] = widen<As, Element>(bytes[m % 2], first_code + m / 2);
  }
  return matrices;
}

// Asynchronously, if there are enough bytes for that. What is not read becomes zeros.
template <int N, typename Element>
__device__ void copy_vector(Element* to, const Element* from, bool is_read) {
  if constexpr (N * sizeof(Element) >= 4) {
    cp_async<N * sizeof(Element)>(to, from, is_read);
  } else {
    store(to, is_read ? load<N>(from) : Vector<Element, N>{});
  }
}

// LINE_CHUNKS adjacent threads copy a row of WIDTH columns, VECTOR elements at a time, as
// `RowInTile` says. A row that is not wanted becomes zeros.
template <int WIDTH, int VECTOR, bool IS_READ_ONCE = false, int PARTS = 1, typename Tile,
          typename Element>
__device__ void copy_row(Tile& tile, int row, const Element* source, bool is_wanted) {
  constexpr int ELEMENTS = Tile::ROW_BYTES / sizeof(Element);
  using Place = RowInTile<WIDTH / PACKING<Element>, ELEMENTS, PARTS>;
  constexpr int STEP = LINE_CHUNKS * VECTOR, BYTES = VECTOR * sizeof(Element);
#pragma unroll(BYTES == CHUNK_BYTES ? 8 : 1)
  for (int start = 0; start < ELEMENTS; start += STEP) {
    const int column = start + threadIdx.x % LINE_CHUNKS * VECTOR;
    if (ELEMENTS % STEP != 0 && column >= ELEMENTS) break;
    const bool is_read = is_wanted && Place::count(column) > 0;
    const Element* from = source + Place::element(column);
    if constexpr (IS_READ_ONCE && BYTES == CHUNK_BYTES) {
      cp_async_streaming(tile.at(row, column), from, is_read);
    } else {
      copy_vector<VECTOR>(tile.at(row, column), from, is_read);
    }
  }
}

// Like copy_row, but at once, from 16-bit floats or codes, and in the order that codes widen to.
template <int WIDTH, int VECTOR, int PARTS = 1, typename Tile, typename Source>
__device__ void copy_row_as_widened(Tile& tile, int row, const Source* source, bool is_wanted) {
  constexpr int COLUMNS = Tile::ROW_BYTES / sizeof(T), RUN = FRAGMENT / 2;
  using Place = RowInTile<WIDTH, COLUMNS, PARTS>;
#pragma unroll
  for (int start = 0; start < COLUMNS; start += LINE_CHUNKS * RUN) {
    const int column = start + threadIdx.x % LINE_CHUNKS * RUN;
    if (column >= COLUMNS) break;
    Vector<Source, RUN> run = {};
    if (is_wanted)
      run = load_in_pieces<RUN, VECTOR>(source + Place::element(column), Place::count(column));
#pragma unroll
    for (int code = 0; code < UNIT_CODES; ++code) {
      store(tile.at(row, widened_column(column) + 8 * code), one_of_each_unit(run, code));
    }
  }
}
