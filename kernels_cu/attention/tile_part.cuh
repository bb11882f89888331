// A warp's part of a tile in shared memory, with addresses that cost the loop over the keys few
// registers and instructions: four for a lane, to which each access adds a constant.
#pragma once

#include "attention/tiles.cuh"
#include "common/ptx/shared_base.cuh"

// What one read gives: 16 x 16 elements, or twice that of four-bit codes.
template <int COUNT>
struct RightFragments {
  RightFragment fragments[COUNT];

  __device__ const RightFragment& operator[](int i) const { return fragments[i]; }

  // Where a code of each unit goes, for one half of the 16 rows.
  template <bool TRANSPOSED>
  __device__ uint32_t& of_code(int half, int code) {
    return fragments[code / 2].pairs[TRANSPOSED ? code % 2 * 2 + half : half * 2 + code % 2];
  }
};

// COLUMNS wide, from a multiple of that on. Rows and columns below count from its corner.
template <typename Tile, int COLUMNS>
struct TilePart {
  using Element = typename Tile::Element;

  Tile& tile;
  uint32_t first_row;
  uint32_t first_column;

  // A lane's chunk, moved by a multiple of eight rows and by columns that add without a carry.
  __device__ Element* at(uint32_t lane_row, uint32_t lane_chunk, int row, int column) const {
    constexpr uint32_t LINE = Tile::WIDTH < LINE_BYTES ? Tile::WIDTH : LINE_BYTES;
    constexpr uint32_t LINE_STRIDE = Tile::PANELS > 1 ? Tile::PANEL_BYTES : LINE_BYTES;
    constexpr bool CARRIES = bytes(COLUMNS) % LINE != 0 && LINE % bytes(COLUMNS) != 0;
    const uint32_t own_row = first_row + lane_row, corner = CARRIES ? 0 : bytes(first_column);
    const uint32_t byte = bytes(CARRIES ? first_column + column : column);
    const uint32_t chunk = lane_chunk ^ own_row % 8 * LINE / LINE_BYTES;
    const uint32_t own =
        own_row * Tile::WIDTH + corner / LINE * LINE_STRIDE + (chunk * CHUNK_BYTES ^ corner % LINE);
    uint8_t* in_line = shared_base(reinterpret_cast<uint8_t*>(&tile) + (own ^ byte % LINE));
    return reinterpret_cast<Element*>(in_line + (row * Tile::WIDTH + byte / LINE * LINE_STRIDE));
  }

  // The left side of a product, of 16-bit elements.
  __device__ Fragment left(int row, int column) const {
    const uint32_t lane = lane_index();
    Fragment matrices;
    ldmatrix(matrices.elements, at(lane % FRAGMENT, lane / FRAGMENT, row, column));
    return matrices;
  }

  // The right side: rows of keys, or TRANSPOSED of values.
  template <typename As, bool TRANSPOSED>
  __device__ auto right(int row, int column) const {
    const uint32_t lane = lane_index();
    RightFragments<PACKING<Element>> right;
    auto& matrices = right.fragments[0].pairs.elements;
    if constexpr (sizeof(Element) == 2 && TRANSPOSED) {
      ldmatrix_transposed(matrices, at(lane % FRAGMENT, lane / FRAGMENT, row, column));
    } else if constexpr (sizeof(Element) == 2) {
      ldmatrix(matrices, at(lane / FRAGMENT * 8 + lane % 8, lane / 8 % 2, row, column));
    } else {
      const Element* start = at(lane % FRAGMENT, 0, row, column);
      uint32_t words[2];
      TRANSPOSED ? ldmatrix_transposed(words, start) : ldmatrix(words, start);
#pragma unroll
      for (int i = 0; i < 2 * UNIT_CODES; ++i) {
        const int half = i / UNIT_CODES, code = i % UNIT_CODES;
        right.template of_code<TRANSPOSED>(half, code) = widen<As, Element>(words[half], code);
      }
    }
    return right;
  }

 private:
  __device__ static constexpr uint32_t bytes(uint32_t columns) {
    return columns * sizeof(Element) / PACKING<Element>;
  }
};

template <int COLUMNS, typename Tile>
__device__ TilePart<Tile, COLUMNS> part_of(Tile& tile, uint32_t first_row, uint32_t first_column) {
  return {tile, first_row, first_column};
}
