// Host versions of kernels_cu/common/ptx/narrow.cuh. The simulator is an sm_80: it has no FP8.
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

constexpr bool HAS_FP8_INSTRUCTIONS = false;

template <typename Code>
uint16_t cvt_fp8_pair(float low, float high);

uint32_t cvt_float16_pair_from_e4m3(uint32_t word, int half);
