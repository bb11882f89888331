// How one warp of the Hopper kernel turns 8-bit rows, as they landed, into an operand of wgmma.
#pragma once

#include "attention/sm90/layout.cuh"
#include "common/codes.cuh"

// Turns the FP8 values of a warp's keys from rows into columns.
//
// A lane's weights are for keys 2t, 2t + 1, 8 + 2t and 9 + 2t of every 16, where wgmma expects 4t
// to 4t + 3. Storing the values' keys in that order saves moving the weights between lanes.
__device__ inline void transpose_values(ValueOperand& to, const ValuePanels* ring, int stage,
                                        int first_key) {
  constexpr int IN_FLIGHT = 4;  // loads; 2 and 6 are within 1% on an H100
  constexpr int RUNS = ceil_div(VALUE_WARP_KEYS, WARP_SIZE);
  constexpr int COUNT = RUNS * VALUE_COLUMNS / CHUNK_BYTES;
  // A lane gets two columns. Half the lanes store the odd one first, against bank conflicts.
  const int lane = lane_index(), column = lane % 8 * 2 + (lane / 4 + lane / 8) % 2;
  const uint32_t first_bytes = lane < 16 ? 0x6420 : 0x7531, second_bytes = first_bytes ^ 0x1111;
  // With the stage in it, the compiler does not keep an address for every chunk in a register.
  const uint32_t row = stage * sizeof(ValuePanels) + ring->swizzled(first_key + lane, 0);
  uint32_t pairs[COUNT][4];
#pragma unroll
  for (int ahead = 0; ahead < COUNT + IN_FLIGHT; ++ahead) {
    if (const int i = ahead - IN_FLIGHT; i >= 0) {
      uint32_t quads[4];
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        const uint32_t* halves = pairs[i] + m / 2 * 2;
        quads[m] = __byte_perm(halves[0], halves[1], m % 2 ? second_bytes : first_bytes);
      }
      const int key = first_key + i % RUNS * WARP_SIZE + lane / 16 * 16;
      stmatrix(to.at(column, key) + i / RUNS * CHUNK_BYTES * LINE_BYTES, quads);
    }
    if (ahead < COUNT) {
      const uint8_t* chunk = ring->data + (row ^ ahead / RUNS * CHUNK_BYTES);
      ldmatrix_transposed(pairs[ahead], chunk + ahead % RUNS * WARP_SIZE * LINE_BYTES);
    }
  }
}

// Eight codes as As. The two warps that widen have no instruction to spare, so int8 goes its own
// way: one flip of the sign bits serves four codes, which a prefix then makes 1152 + code.
template <typename As, typename Code>
__device__ uint4 widen_words(uint32_t low, uint32_t high) {
  if constexpr (is_same<Code, int8_t> && is_same<As, float16>) {
    constexpr uint32_t SIGN_BITS = 0x80808080, PREFIX = 0x64, MINUS_1152 = codes::twice(0xE480);
    const auto pair = [](uint32_t word, int half) {
      const uint32_t biased = __byte_perm(word ^ SIGN_BITS, PREFIX, half ? 0x4342 : 0x4140);
      return fma_pair<As>(biased, codes::powers_of_two<As>(0), MINUS_1152);
    };
    return {pair(low, 0), pair(low, 1), pair(high, 0), pair(high, 1)};
  } else {
    return widen_eight<As, Code>({low, high});
  }
}

// Widens the codes of a warp's keys, eight rows of a panel at a time. The lanes that go to shared
// memory together have different rows, and so different banks.
template <typename As, typename Code, typename Tile, typename CodeTile>
__device__ void widen_rows(Tile& to, CodeTile& from, int first_key) {
  constexpr int IN_FLIGHT = 3;  // loads
  constexpr int COUNT = VALUE_WARP_KEYS / 8 * Tile::PANELS;
  const int row = first_key + lane_index() % 8, chunk = lane_index() / 8;
  const auto channel = [&](int i) {
    return i % Tile::PANELS * LINE_BYTES / 2 + chunk * CHUNK_BYTES;
  };
  const auto rows_on = [](int i) { return i / Tile::PANELS * 8 * LINE_BYTES; };
  uint4 codes[COUNT];
#pragma unroll
  for (int ahead = 0; ahead < COUNT + IN_FLIGHT; ++ahead) {
    if (const int i = ahead - IN_FLIGHT; i >= 0) {
      const auto [a, b, c, d] = codes[i];
      store_word(to.at(row, 2 * channel(i)) + rows_on(i), widen_words<As, Code>(a, b));
      store_word(to.at(row, 2 * channel(i) + CHUNK_BYTES) + rows_on(i),
                 widen_words<As, Code>(c, d));
    }
    if (ahead < COUNT)
      codes[ahead] = load_word<uint4>(from.at(row, channel(ahead)) + rows_on(ahead));
  }
}
