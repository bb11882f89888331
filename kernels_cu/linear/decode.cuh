// From an operand's codes to pairs of T, exactly, in registers.
//
// Decoding takes a term that holds for a whole group. For integers it takes an int8 zero point off.
// For NVFP4, whose short groups would spend long on sums of their own, it applies the scale: e2m1
// times e4m3 fits either T. All other scales, and float zero points, are left to the caller.
#pragma once

#include "linear/problem.cuh"

template <typename Format>
constexpr bool DECODES_SCALE = Format::GROUP == 16 && is_same<typename Format::Code, float4_e2m1> &&
                               is_same<typename Format::Scale, float8_e4m3fn>;
template <typename Format>
constexpr bool DECODES_ZERO = Format::HAS_ZEROS && is_same<typename Format::Zero, int8_t>;
template <typename Format>
constexpr bool HAS_TERMS = DECODES_SCALE<Format> || DECODES_ZERO<Format>;

// With DECODES_SCALE, values come out this many times too small: one factor makes up for both the
// exponent's bias and the scale, and the whole of it would not fit T.
template <typename Format>
constexpr float SHORTFALL = !DECODES_SCALE<Format> ? 1.0f
                            : is_same<T, float16>  ? 0x1p7f
                                                   : 0x1p8f;

// A narrow integer code, put at INTEGER_BIT of the mantissa of INTEGER_BASE, reads as their sum.
// The base is small enough for T to hold its sum with any zero point.
constexpr int INTEGER_BIT = is_same<T, bfloat16> ? 3 : 0;
constexpr int INTEGER_EXPONENT = codes::MANTISSA_BITS<T> - INTEGER_BIT;
constexpr int INTEGER_BASE = 1 << INTEGER_EXPONENT;

template <typename Format>
__device__ uint32_t zero_term(int zero) {
  const int offset = Format::BITS < 8 ? INTEGER_BASE + (1 << (Format::BITS - 1)) : 0;
  return pack_pair<T>(-(zero + offset), -(zero + offset));
}

template <typename Format>
__device__ uint32_t scale_term(float scale) {
  const float factor = scale * ((is_same<T, float16> ? 0x1p14f : 0x1p126f) / SHORTFALL<Format>);
  return pack_pair<T>(factor, factor);
}

// The e2m1 code at this bit of each half, with its bits moved to T's sign, exponent and mantissa.
__device__ inline uint32_t place_e2m1(uint32_t word, int bit) {
  using namespace codes;
  constexpr int SHIFT = PLACING_SHIFT<T, float4_e2m1>;
  constexpr uint32_t MAGNITUDE = MAGNITUDES<T, float4_e2m1>;
  if constexpr (is_same<T, bfloat16>) {  // the two shifted copies do not overlap
    const uint32_t nibbles = word >> bit / 8 * 8 & twice(0xF) << bit % 8;
    return nibbles * ((1 << 12 | 1 << SHIFT) >> bit % 8) & (SIGNS | MAGNITUDE);
  }
  return mask_and_flip(word >> bit << SHIFT, MAGNITUDE, word >> bit << 12 & SIGNS);
}

// Decodes the narrow code at this bit of each half of a word, whatever the other bits hold.
template <typename Format>
__device__ uint32_t decode_halves(uint32_t halves, int bit, uint32_t term) {
  using namespace codes;
  if constexpr (DECODES_SCALE<Format>) {
    return fma_pair<T>(place_e2m1(halves, bit), term, SIGNS);
  } else if constexpr (DECODES_ZERO<Format>) {
    constexpr uint32_t MASK = twice((1 << Format::BITS) - 1) << INTEGER_BIT;
    constexpr uint32_t FLIPS = powers_of_two<T>(INTEGER_EXPONENT) | twice(1 << (Format::BITS - 1))
                                                                        << INTEGER_BIT;
    const int shift = bit - INTEGER_BIT;
    const uint32_t placed = shift >= 0 ? halves >> shift : halves << -shift;
    return fma_pair<T>(mask_and_flip(placed, MASK, FLIPS), powers_of_two<T>(0), term);
  } else {
    return decode_apart<T, typename Format::Code>(halves >> bit, 0);
  }
}

// Codes 2i and 2i + 1 of a word.
template <typename Format>
__device__ uint32_t decode_adjacent(uint32_t word, int i, uint32_t term) {
  constexpr int BITS = Format::BITS;
  if constexpr (!Format::IS_QUANTIZED) {
    return word;
  } else if constexpr (BITS == 8) {
    const uint32_t pair = decode_pair<T, typename Format::Code>(word, i);
    return DECODES_ZERO<Format> ? fma_pair<T>(pair, codes::powers_of_two<T>(0), term) : pair;
  } else {
    const uint32_t first = word >> 2 * i * BITS;
    return decode_halves<Format>(__byte_perm(first, first >> BITS, 0x0400), 0, term);
  }
}

// Codes i and i + 4 of a word of eight: the quickest way, and what prepare_weight arranges for.
template <typename Format>
__device__ uint32_t decode_nibbles(uint32_t word, int i, uint32_t term) {
  static_assert(Format::BITS == 4);
  return decode_halves<Format>(word, 4 * i, term);
}

// Prepared int4 takes a quarter fewer instructions where its values may come out too small. Either
// nibble of a half's low byte reads as a subnormal T where it lies, so a word needs only one shift.
template <typename Format>
constexpr bool HAS_SMALL_NIBBLES = is_same<typename Format::Code, int4_t> && WEIGHT_IS_PREPARED &&
                                   Format::HAS_ZEROS == DECODES_ZERO<Format>;
template <typename Format>
constexpr float QUICK_SHORTFALL =
    HAS_SMALL_NIBBLES<Format> ? 1 << (codes::MANTISSA_BITS<T> - 1) : SHORTFALL<Format>;

template <typename Format>
__device__ uint32_t quick_zero_term(int zero) {
  if (!HAS_SMALL_NIBBLES<Format>) return zero_term<Format>(zero);
  const float term = -(zero + 8) * (1 / QUICK_SHORTFALL<Format>);
  return pack_pair<T>(term, term);
}

template <typename Format>
__device__ uint32_t decode_nibbles_quickly(uint32_t word, int i, uint32_t term) {
  using namespace codes;
  if (!HAS_SMALL_NIBBLES<Format>) return decode_nibbles<Format>(word, i, term);
  const int bit = i % 2 * 4;
  const uint32_t placed = mask_and_flip(word >> i / 2 * 8, twice(0xF) << bit, twice(8) << bit);
  return fma_pair<T>(placed, powers_of_two<T>(EXPONENT_BIAS<T> - bit),
                     Format::HAS_ZEROS ? term : quick_zero_term<Format>(0));
}
