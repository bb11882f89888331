// Host versions of kernels_cu/common/ptx/convert.cuh.
#pragma once

#include "common/types.cuh"

inline float to_float(float x) { return x; }

inline float to_float(bfloat16 x) { return __uint_as_float(uint32_t(x.bits) << 16); }

inline float to_float(float16 x) {
  const uint32_t sign = uint32_t(x.bits & 0x8000) << 16, magnitude = x.bits & 0x7FFF;
  if (magnitude < 0x0400) return __uint_as_float(sign | __float_as_uint(magnitude * 0x1p-24f));
  const uint32_t rebias = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
  return __uint_as_float(sign | ((magnitude << 13) + (rebias << 23)));
}

namespace simulator {

constexpr uint16_t CANONICAL_NAN = 0x7FFF;

// x / 2^bits, with ties going to even.
inline uint32_t round_shift(uint32_t x, int bits) {
  return (x + (1u << (bits - 1)) - 1 + (x >> bits & 1)) >> bits;
}

inline uint16_t float16_magnitude(float x) {
  if (x >= 65520.0f) return 0x7C00;
  if (x < 0x1p-14f) return uint16_t(rintf(x * 0x1p24f));
  return round_shift(__float_as_uint(x) - ((127 - 15) << 23), 13);
}

}  // namespace simulator

template <typename T>
T from_float(float x) {
  const uint32_t bits = __float_as_uint(x);
  if constexpr (is_same<T, float>) {
    return x;
  } else if (isnan(x)) {
    return {simulator::CANONICAL_NAN};
  } else if constexpr (is_same<T, bfloat16>) {
    return {uint16_t(simulator::round_shift(bits, 16))};
  } else {
    return {uint16_t((bits >> 16 & 0x8000) | simulator::float16_magnitude(fabsf(x)))};
  }
}

template <typename T>
uint32_t pack_pair(float low, float high) {
  return from_float<T>(low).bits | uint32_t(from_float<T>(high).bits) << 16;
}

template <typename T>
float2 unpack_pair(uint32_t pair) {
  return {to_float(T{uint16_t(pair)}), to_float(T{uint16_t(pair >> 16)})};
}
