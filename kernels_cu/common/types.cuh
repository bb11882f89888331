// Element types and the few basics that every kernel gets without including anything.
#pragma once

using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;
using size_t = decltype(sizeof(0));

// NVRTC has no <math.h>.
#ifndef INFINITY
#define INFINITY __builtin_bit_cast(float, 0x7F800000)
#define NAN __builtin_bit_cast(float, 0x7FC00000)
#endif

// Narrow floats are storage only. Arithmetic is in float: see common/ptx/convert.cuh.
struct float16 {
  uint16_t bits;
};
struct bfloat16 {
  uint16_t bits;
};
struct float8_e4m3fn {
  uint8_t bits;
};
struct float8_e5m2 {
  uint8_t bits;
};
struct float8_e8m0fnu {
  uint8_t bits;
};
// Codes that share a byte. These only name a type for common/codes.cuh.
struct float4_e2m1 {};
struct int4_t {};
struct int2_t {};
struct float12_e4m7 {};

constexpr int WARP_SIZE = 32;
constexpr uint32_t FULL_WARP = 0xFFFFFFFF;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;

template <typename A, typename B>
constexpr bool is_same = false;
template <typename A>
constexpr bool is_same<A, A> = true;

// clang-format off
template <bool FIRST, typename A, typename B> struct TypeChoice { using Type = A; };
template <typename A, typename B> struct TypeChoice<false, A, B> { using Type = B; };
template <bool FIRST, typename A, typename B> using TypeIf = typename TypeChoice<FIRST, A, B>::Type;
// clang-format on

template <typename A, typename B>
__device__ constexpr auto ceil_div(A dividend, B divisor) {
  return (dividend + divisor - 1) / divisor;
}

__device__ inline float infinity() { return __uint_as_float(0x7F800000); }
