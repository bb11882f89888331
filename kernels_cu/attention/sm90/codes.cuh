// How one warp of the Hopper kernel turns rows of codes, as they landed, into an operand of wgmma.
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

// Eight e2m1 codes as e5m2, which holds them exactly. Their magnitudes pick bytes from a table.
__device__ inline Vector<uint32_t, 2> as_e5m2(uint32_t word) {
  constexpr uint32_t LOWER = 0x3E3C3800, UPPER = 0x46444240, SIGN_BITS = 0x80808080;
  const uint32_t magnitudes = word & 0x77777777;
  Vector<uint32_t, 2> bytes;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint32_t signs = __byte_perm(word << 4, word, i ? 0x7362 : 0x5140);
    bytes[i] = mask_and_flip(signs, SIGN_BITS, __byte_perm(LOWER, UPPER, magnitudes >> 16 * i));
  }
  return bytes;
}

// What a lane widens at a time: two chunks of a stage, and one of NVFP4's groups.
template <typename Code>
using CodeRun = Codes<Code, GROUP_CHANNELS>;

// Half of a run as As. The two warps that widen have no instruction to spare, so int8 goes its own
// way: one flip of the sign bits serves four codes, which a prefix then makes 1152 + code.
template <typename As, typename Code>
__device__ uint4 widen_half(const CodeRun<Code>& run, int half, uint32_t group_scale) {
  if constexpr (is_same<Code, float4_e2m1>) {
    const auto [a, b, c, d] = widen_eight<As, float8_e5m2>(as_e5m2(run.pairs[half]));
    const auto scaled = [&](uint32_t x) { return fma_pair<As>(x, group_scale, codes::SIGNS); };
    return {scaled(a), scaled(b), scaled(c), scaled(d)};
  } else if constexpr (is_same<Code, int4_t>) {
    const auto pair = [&](int i) { return decode_pair<As, Code>(run.pairs[half], i); };
    return {pair(0), pair(1), pair(2), pair(3)};
  } else if constexpr (is_same<Code, int8_t> && is_same<As, float16>) {
    constexpr uint32_t SIGN_BITS = 0x80808080, PREFIX = 0x64, MINUS_1152 = codes::twice(0xE480);
    const auto pair = [&](int i) {
      const uint32_t word = run.pairs[2 * half + i / 2];
      const uint32_t biased = __byte_perm(word ^ SIGN_BITS, PREFIX, i % 2 ? 0x4342 : 0x4140);
      return fma_pair<As>(biased, codes::powers_of_two<As>(0), MINUS_1152);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  } else {
    return widen_eight<As, Code>({run.pairs[2 * half], run.pairs[2 * half + 1]});
  }
}

// Widens the codes of a warp's keys, eight rows of a panel at a time. The lanes that go to shared
// memory together have different rows, and so different banks.
template <typename As, typename Code, typename Tile, typename CodeTile, typename Table>
__device__ void widen_rows(Tile& to, CodeTile& from, const Table& groups, int first_key) {
  constexpr int IN_FLIGHT = IS_NVFP4 ? 2 : 3;  // loads
  constexpr int COUNT = VALUE_WARP_KEYS / 8 * Tile::PANELS;
  const int row = first_key + lane_index() % 8, chunk = lane_index() / 8;
  const auto channel = [&](int i) {
    return i % Tile::PANELS * PANEL_CHANNELS + chunk * GROUP_CHANNELS;
  };
  const auto rows_on = [](int i) { return i / Tile::PANELS * 8; };
  CodeRun<Code> runs[COUNT];
  uint32_t scales[COUNT] = {};
#pragma unroll
  for (int ahead = 0; ahead < COUNT + IN_FLIGHT; ++ahead) {
    if (const int i = ahead - IN_FLIGHT; i >= 0) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        store_word(to.at(row, 2 * channel(i) + half * CHUNK_BYTES) + rows_on(i) * LINE_BYTES,
                   widen_half<As, Code>(runs[i], half, scales[i]));
      }
    }
    if (ahead < COUNT) {
      const uint8_t* first = from.at(row, channel(ahead) / PACKING<Code>);
      runs[ahead] = load<sizeof(runs[0])>(first + rows_on(ahead) * LINE_BYTES);
      const int key = row + rows_on(ahead);
      if (IS_NVFP4) scales[ahead] = groups.pair(key, key, channel(ahead) / GROUP_CHANNELS);
    }
  }
}
