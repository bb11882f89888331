// MLA's packed cache rows, as FlashMLA and the engines lay them out: VALUE_DIM e4m3 codes, a float
// scale for each PACKED_GROUP of them, and the rotary part in 16 bits. `Problem::v` points at the
// codes, though Cached is T. They are dequantized to T on their way into a tile.
//
// Constants: HAS_PACKED_ROWS.
#pragma once

#include "attention/tiles.cuh"

constexpr int PACKED_GROUP = 128;
constexpr int PACKED_GROUPS = VALUE_DIM / PACKED_GROUP;

__device__ inline uint4 dequantize_eight(uint2 codes, float scale) {
  const auto pair = [&](uint32_t word, int i) {
    const float2 both = unpack_pair<float16>(widen_pair<float16, float8_e4m3fn>(word, i));
    return pack_pair<T>(both.x * scale, both.y * scale);
  };
  return {pair(codes.x, 0), pair(codes.x, 1), pair(codes.y, 0), pair(codes.y, 1)};
}

// LINE_CHUNKS adjacent threads share a row. Of each group, a thread has the channels of two chunks.
// It copies their codes into the first and their scale into the second, so no barrier is needed
// before it widens them.
template <typename Tile, typename Visit>
__device__ void for_each_chunk_pair(Tile& tile, int row, Visit visit) {
#pragma unroll
  for (int group = 0; group < PACKED_GROUPS; ++group) {
    const int column = group * PACKED_GROUP + threadIdx.x % LINE_CHUNKS * 2 * Tile::CHUNK;
    visit(tile.at(row, column), tile.at(row, column + Tile::CHUNK), group, column);
  }
}

template <typename Tile>
__device__ void copy_packed_row(Tile& tile, int row, const void* source, bool is_wanted) {
  const uint8_t* codes = static_cast<const uint8_t*>(source);
  const float* scales = reinterpret_cast<const float*>(codes + VALUE_DIM);
  for_each_chunk_pair(tile, row, [&](void* first, void* second, int group, int column) {
    cp_async(first, codes + column, is_wanted);
    cp_async<4>(second, scales + group, is_wanted);
  });
}

// Once the thread's own copies have landed.
template <typename Tile>
__device__ void widen_packed_row(Tile& tile, int row) {
  for_each_chunk_pair(tile, row, [](void* first, void* second, int, int) {
    const uint4 codes = load_word<uint4>(first);
    const float scale = load_word<float>(second);
    store_word(first, dequantize_eight({codes.x, codes.y}, scale));
    store_word(second, dequantize_eight({codes.z, codes.w}, scale));
  });
}
