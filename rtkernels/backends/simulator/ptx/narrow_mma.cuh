// Host versions of kernels_cu/common/ptx/narrow_mma.cuh. A lane fetches its rows and columns.
#pragma once

#include "common/types.cuh"

namespace simulator {

inline double power_of_2(int exponent) {
  return __builtin_bit_cast(double, uint64_t(1023 + exponent) << 52);
}

template <typename Code>
double value_of(uint32_t code) {
  constexpr bool IS_FP4 = is_same<Code, float4_e2m1>, IS_E5M2 = is_same<Code, float8_e5m2>;
  constexpr int SIGN = IS_FP4 ? 8 : 128, FRACTION = IS_FP4 ? 1 : IS_E5M2 ? 2 : 3;
  constexpr int BIAS = (SIGN >> FRACTION) / 2 - 1, ONE = 1 << FRACTION;
  if (is_same<Code, float8_e8m0fnu>) return code == 0xFF ? NAN : power_of_2(int(code) - 127);
  const int magnitude = code % SIGN, exponent = magnitude / ONE, fraction = magnitude % ONE;
  double size = (exponent ? ONE + fraction : 2 * fraction) * power_of_2(exponent - BIAS - FRACTION);
  if (magnitude >= (IS_E5M2 ? 0x7C : 0x7F)) size = magnitude == 0x7C ? INFINITY : NAN;
  return code & SIGN ? -size : size;
}

// One row of A or column of B. `low` and `high` are the halves of it that a group of lanes holds.
template <typename Code>
struct CodeLine {
  static constexpr int WORD_CODES = is_same<Code, float4_e2m1> ? 8 : 4, DEPTH = 8 * WORD_CODES;
  double values[DEPTH];

  __attribute__((noinline)) CodeLine(uint32_t low, uint32_t high, int group, Site site) {
    constexpr int BITS = 32 / WORD_CODES;
    for (int member = 0; member < 4; ++member) {
      uint64_t codes =
          shuffle(ALL_LANES, uint64_t(high) << 32 | low, 4 * group + member, LANES, site);
      for (int i = 0; i < 2 * WORD_CODES; ++i, codes >>= BITS) {
        const int k = i / WORD_CODES * DEPTH / 2 + member * WORD_CODES + i % WORD_CODES;
        values[k] = value_of<Code>(codes % (1 << BITS));
      }
    }
  }
};

// Calls add(entry of C, first k, sum) with the exact sum of each 16 products.
template <typename A, typename B, typename Add>
void for_each_block(const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high, Site site, Add add) {
  const int group = thread_index.x % LANES / 4, pair = thread_index.x % 4 * 2;
  const CodeLine<A> rows[] = {{a[0], a[2], group, site}, {a[1], a[3], group, site}};
  const CodeLine<B> columns[] = {{b_low, b_high, pair, site}, {b_low, b_high, pair + 1, site}};
  for (int entry = 0; entry < 4; ++entry) {
    for (int first = 0; first < rows[0].DEPTH; first += 16) {
      double sum = 0;
      for (int k = first; k < first + 16; ++k)
        sum += rows[entry / 2].values[k] * columns[entry % 2].values[k];
      add(entry, first, sum);
    }
  }
}

}  // namespace simulator

// As on sm_89, which keeps the fewest bits.
template <typename A, typename B>
__attribute__((noinline)) void mma_fp8(float (&c)[4], const uint32_t (&a)[4], uint32_t b_low,
                                       uint32_t b_high, CALL_SITE) {
  simulator::for_each_block<A, B>(a, b_low, b_high, site, [&](int entry, int, double sum) {
    c[entry] = __uint_as_float(__float_as_uint(c[entry] + sum) & ~0u << (23 - 13));
  });
}

template <typename A, typename B, typename Scale>
__attribute__((noinline)) void mma_block_scaled(float (&c)[4], const uint32_t (&a)[4],
                                                uint32_t b_low, uint32_t b_high, uint32_t a_scales,
                                                uint32_t b_scales, uint16_t first_byte, CALL_SITE) {
  using namespace simulator;
  constexpr bool IS_NVFP4 = is_same<Scale, float8_e4m3fn>;
  constexpr int BLOCK = IS_NVFP4 ? 16 : 32;
  if (first_byte > 3 || first_byte % (CodeLine<A>::DEPTH / BLOCK)) fail("no such scales", site);
  const int group = thread_index.x % LANES / 4, pair = thread_index.x % 4 * 2;
  uint32_t row_words[2], column_words[2];
  for (int i = 0; i < 2; ++i) {
    row_words[i] = shuffle(ALL_LANES, a_scales, 4 * group + i, LANES, site);
    column_words[i] = shuffle(ALL_LANES, b_scales, 4 * (pair + i), LANES, site);
  }
  double totals[] = {c[0], c[1], c[2], c[3]};
  for_each_block<A, B>(a, b_low, b_high, site, [&](int entry, int k, double sum) {
    const auto scale = [&](uint32_t word) {
      return value_of<Scale>(word >> 8 * (first_byte + k / BLOCK) & (IS_NVFP4 ? 0x7F : 0xFF));
    };
    totals[entry] += sum * scale(row_words[entry / 2]) * scale(column_words[entry % 2]);
  });
  for (int entry = 0; entry < 4; ++entry) c[entry] = totals[entry];
}
