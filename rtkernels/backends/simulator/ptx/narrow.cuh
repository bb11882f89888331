// Host versions of kernels_cu/common/ptx/narrow.cuh.
#pragma once

#include "common/ptx/convert.cuh"

namespace simulator {

// By its bits, since the simulator flushes subnormal floats as the GPU does.
inline double widen(float x) {
  const uint32_t bits = __float_as_uint(x);
  if (bits & 0x7F800000) return x;
  return (bits & 0x007FFFFF) * (bits >> 31 ? -0x1p-149 : 0x1p-149);
}

inline float fma_with_subnormals(float a, float b, float c) {
  return widen(a) * widen(b) + widen(c);
}

}  // namespace simulator

template <typename T>
uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  const float2 x = unpack_pair<T>(a), y = unpack_pair<T>(b), z = unpack_pair<T>(c);
  return pack_pair<T>(simulator::fma_with_subnormals(x.x, y.x, z.x),
                      simulator::fma_with_subnormals(x.y, y.y, z.y));
}

inline uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t flips) {
  return (word & mask) ^ flips;
}

inline uint32_t widen_bytes(uint32_t word, int byte) {
  return uint16_t(int8_t(word >> 8 * byte)) | uint32_t(int8_t(word >> 8 * (byte + 1))) << 16;
}

inline float multiply_with_subnormals(float a, float b) {
  return simulator::widen(a) * simulator::widen(b);
}

#ifndef WITHOUT_FP8_INSTRUCTIONS
constexpr bool HAS_FP8_INSTRUCTIONS = SIMULATOR_CONVERTS_FP8;
#else
constexpr bool HAS_FP8_INSTRUCTIONS = false;
#endif

template <typename Code>
uint16_t cvt_fp8_pair(float low, float high) {
  constexpr bool IS_E4M3 = is_same<Code, float8_e4m3fn>;
  constexpr int FRACTION_BITS = IS_E4M3 ? 3 : 2, BIAS = IS_E4M3 ? 7 : 15;
  constexpr float GREATEST = IS_E4M3 ? 448 : 57344, LEAST_NORMAL = 1.0f / (1 << (BIAS - 1));
  const auto encode = [](float x) -> uint32_t {
    if (isnan(x)) return 0x7F;
    const uint32_t sign = __float_as_uint(x) >> 24 & 0x80;
    const float size = min(fabsf(x), GREATEST);
    if (size < LEAST_NORMAL) return sign | int(rintf(size * ((1 << FRACTION_BITS) / LEAST_NORMAL)));
    const uint32_t rebiased = __float_as_uint(size) - ((127 - BIAS) << 23);
    return sign | simulator::round_shift(rebiased, 23 - FRACTION_BITS);
  };
  return encode(low) | encode(high) << 8;
}

inline uint32_t cvt_uint8_quad(float a, float b, float c, float d) {
  const auto byte = [](float x) -> uint32_t { return x > 0 ? rintf(min(x, 255.0f)) : 0; };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}

inline uint32_t cvt_float16_pair_from_e4m3(uint32_t word, int half) {
  const auto decode = [](uint8_t code) -> uint32_t {
    if ((code & 0x7F) == 0x7F) return simulator::CANONICAL_NAN;
    const float16 scaled_down = {uint16_t((code & 0x80) << 8 | (code & 0x7F) << 7)};
    return from_float<float16>(to_float(scaled_down) * 0x1p8f).bits;
  };
  return decode(word >> 16 * half) | decode(word >> (16 * half + 8)) << 16;
}
