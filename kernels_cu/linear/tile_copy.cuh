// A tile of an operand in shared memory, and how the block's threads fill it.
#pragma once

#include "common/ptx/async_copy.cuh"
#include "common/vector.cuh"

constexpr int CHUNK_BYTES = 16;
constexpr int LINE_BYTES = 128;

// ROWS rows whose chunks are shuffled within each line of 128 bytes. The key is the row's number
// with its three bits reversed, so that no two of these accesses meet in a bank: one chunk from
// each of eight rows, two from each of four, or four from each of two.
template <int ROWS, int ROW_BYTES>
struct alignas(LINE_BYTES) SharedTile {
  static_assert(ROW_BYTES >= CHUNK_BYTES && (ROW_BYTES & (ROW_BYTES - 1)) == 0);
  static constexpr int LINE_ROWS = ceil_div(LINE_BYTES, ROW_BYTES);

  uint8_t bytes[ROWS * ROW_BYTES];

  // Adding a multiple of 8 to `row` adds that many rows, and `^` moves along one.
  __device__ static uint32_t offset(uint32_t row, uint32_t byte) {
    const uint32_t line = row % 8 / LINE_ROWS;
    const uint32_t key = ((line & 1) << 2 | (line & 2) | line >> 2) / LINE_ROWS;
    return row * ROW_BYTES + (byte ^ key * CHUNK_BYTES);
  }
};

// One thread's part in copying tile after tile along the same rows. Both the rows' addresses and
// their length are multiples of ALIGNMENT bytes; below 4 the copy is not asynchronous.
template <int ROWS, int ROW_BYTES, int ALIGNMENT>
class TileCopier {
  using Tile = SharedTile<ROWS, ROW_BYTES>;
  static constexpr int ROW_THREADS = ROW_BYTES / CHUNK_BYTES;
  static constexpr int PASS_ROWS = THREADS / ROW_THREADS;
  static constexpr int PASSES = ceil_div(ROWS, PASS_ROWS);
  static_assert(THREADS % ROW_THREADS == 0);

  const uint8_t* sources[PASSES];
  uint32_t length;

  __device__ static uint32_t own_row(int pass) {
    return pass * PASS_ROWS + threadIdx.x / ROW_THREADS;
  }
  __device__ static uint32_t own_byte() { return threadIdx.x % ROW_THREADS * CHUNK_BYTES; }

  __device__ void copy_chunk(uint8_t* chunk, const uint8_t* row, uint32_t start) const {
#pragma unroll 1
    for (int byte = 0; byte < CHUNK_BYTES; byte += ALIGNMENT) {
      const bool in_bounds = start + byte < length;
      if constexpr (ALIGNMENT >= 4) {
        cp_async<ALIGNMENT>(chunk + byte, row + start + byte, in_bounds);
      } else {
        using Piece = Vector<uint8_t, ALIGNMENT>;
        store(chunk + byte, in_bounds ? load<ALIGNMENT>(row + start + byte) : Piece{});
      }
    }
  }

 public:
  // `locate(row)` gives null for a row that nobody needs. Such a row of the tile holds garbage.
  template <typename Locate>
  __device__ TileCopier(Locate locate, uint32_t length) : length(length) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const void* row = own_row(pass) < ROWS ? locate(own_row(pass)) : nullptr;
      sources[pass] = static_cast<const uint8_t*>(row);
    }
  }

  // Starts to copy the rows' tile number `step`. Bytes past their end become zeros.
  __device__ void copy(Tile& tile, int step) const {
    const uint32_t start = step * ROW_BYTES + own_byte();
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      uint8_t* chunk = tile.bytes + Tile::offset(own_row(pass), own_byte());
      if (sources[pass]) copy_chunk(chunk, sources[pass], start);
    }
  }

  __device__ void prefetch(int step) const {
    const uint32_t start = step * ROW_BYTES + own_byte();
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      if (sources[pass] && start < length) prefetch_l2(sources[pass] + start);
    }
  }
};
