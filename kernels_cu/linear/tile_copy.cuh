// A tile of an operand in shared memory, and how the block's threads fill it.
#pragma once

#include "common/ptx/async_copy.cuh"
#include "common/tile.cuh"
#include "common/vector.cuh"

template <int ROWS, int ROW_BYTES>
using CodeTile =
    SharedTile<uint8_t, ROWS, ROW_BYTES, USES_TMA ? Swizzle::panels : Swizzle::reversed_rows>;

template <int BYTES, bool IS_READ_ONCE>
__device__ void copy_piece(uint8_t* piece, const uint8_t* source, bool in_bounds) {
  if constexpr (BYTES == CHUNK_BYTES && IS_READ_ONCE) {
    cp_async_streaming(piece, source, in_bounds);
  } else {
    cp_async<BYTES>(piece, source, in_bounds);
  }
}

// One thread's part in copying tile after tile along the same rows. Both the rows' addresses and
// their length are multiples of ALIGNMENT bytes. IS_FULL promises that no row is missing.
template <int ROWS, int ROW_BYTES, int ALIGNMENT, bool IS_FULL>
class TileCopier {
  using Tile = CodeTile<ROWS, ROW_BYTES>;
  static constexpr int WIDTH = Tile::WIDTH;
  static constexpr int ROW_THREADS = WIDTH / CHUNK_BYTES;
  static constexpr int PASS_ROWS = THREADS / ROW_THREADS;
  static constexpr int PASSES = ceil_div(ROWS, PASS_ROWS);
  static_assert(THREADS % ROW_THREADS == 0);

  const uint8_t* sources[PASSES];  // of the thread's chunks of the first tile
  uint32_t places[PASSES];
  int rows_left;   // from the thread's first row on
  int bytes_left;  // from its first chunk on

  __device__ static uint32_t own_row() { return threadIdx.x % THREADS / ROW_THREADS; }
  __device__ static uint32_t own_byte() { return threadIdx.x % ROW_THREADS * CHUNK_BYTES; }
  __device__ bool has_row(int pass) const {
    return (IS_FULL && (pass + 1) * PASS_ROWS <= ROWS) || pass * PASS_ROWS < rows_left;
  }

  template <bool IS_READ_ONCE>
  __device__ void copy_asynchronously(uint8_t* panel, int number) const {
#pragma unroll 1
    for (uint32_t byte = 0; byte < CHUNK_BYTES; byte += ALIGNMENT) {
      const uint32_t start = computed_once(number * WIDTH + byte);
      const bool in_bounds = int(start) < bytes_left;
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        if (has_row(pass)) {
          copy_piece<ALIGNMENT, IS_READ_ONCE>(panel + places[pass] + byte, sources[pass] + start,
                                              in_bounds);
        }
      }
    }
  }

  // For pieces too small for cp.async. All loads come first, so that they wait together.
  __device__ void copy_through_registers(uint8_t* panel, int number) const {
    using Piece = typename WidestWord<ALIGNMENT>::Type;
    const int start = number * WIDTH;
    Vector<uint32_t, CHUNK_BYTES / 4> chunks[PASSES] = {};
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
#pragma unroll
      for (int byte = 0; byte < CHUNK_BYTES; byte += ALIGNMENT) {
        const bool exists = has_row(pass) && start + byte < bytes_left;
        const uint32_t piece = exists ? load_word<Piece>(sources[pass] + start + byte) : 0;
        chunks[pass][byte / 4] |= piece << byte % 4 * 8;
      }
    }
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      if (has_row(pass)) store_word(panel + places[pass], chunks[pass].words[0]);
    }
  }

 public:
  // `locate(row)` gives the address of each of the first `rows` rows. The others stay garbage.
  template <typename Locate>
  __device__ TileCopier(Locate locate, uint32_t rows, uint32_t length)
      : rows_left(computed_once(rows - own_row())), bytes_left(computed_once(length - own_byte())) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int eights = pass * PASS_ROWS / 8 * 8, rest = pass * PASS_ROWS % 8;
      const void* row = locate(min(own_row() + pass * PASS_ROWS, rows - 1));
      sources[pass] = computed_once(static_cast<const uint8_t*>(row) + own_byte());
      places[pass] = computed_once(Tile::swizzled(own_row() + rest, own_byte())) + eights * WIDTH;
    }
  }

  // Starts to copy the rows' tile number `step`. Bytes past their end become zeros.
  template <bool IS_READ_ONCE = false>
  __device__ void copy(Tile& tile, int step) const {
#pragma unroll
    for (int i = 0; i < Tile::PANELS; ++i) {
      uint8_t* panel = tile.data + i * Tile::PANEL_BYTES;
      if constexpr (ALIGNMENT >= 4) {
        copy_asynchronously<IS_READ_ONCE>(panel, step * Tile::PANELS + i);
      } else {
        copy_through_registers(panel, step * Tile::PANELS + i);
      }
    }
  }

  // Asks L2 for tile number `step`.
  __device__ void prefetch(int step) const {
    const int start = step * ROW_BYTES, bytes = min(ROW_BYTES, bytes_left - start);
    if (ALIGNMENT < CHUNK_BYTES || own_byte() > 0 || bytes <= 0) return;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      if (has_row(pass)) prefetch_l2(sources[pass] + start, bytes);
    }
  }
};
