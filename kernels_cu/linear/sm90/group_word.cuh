// What decoding needs to know of a group of weights, in one word from the helpers to the consumers.
//
// A group's scale multiplies its codes in T. Where that would lose bits of the scale or overflow,
// the product KEEPS_UNITS: the scale is split into a factor that does neither, and a float that the
// sums are counted in while the group lasts.
//
// Constants: KEEPS_UNITS.
#pragma once

#include "linear/decode.cuh"

struct ScaleParts {
  float factor;
  float unit;
};

// Units are never zero, and the ratio of any two is far from float's limits.
__device__ inline ScaleParts split_scale(float scale) {
  if constexpr (is_same<T, bfloat16>) {
    constexpr uint32_t MANTISSA = 0x007FFFFF, ONE = 0x3F800000;
    const uint32_t bits = __float_as_uint(scale);
    const float power_of_two = fmaf(scale, 0.0f, __uint_as_float(bits & ~MANTISSA));  // or NaN
    return {power_of_two, __uint_as_float(bits & MANTISSA | ONE)};
  }
  // A float16 scale of up to 256 times an integer of up to 255 neither overflows nor underflows.
  const bool fits = fabsf(scale) <= (IS_INTEGER_CODE<WeightFormat::Code> ? 256.0f : 0.0f);
  return fits ? ScaleParts{scale, 1.0f} : ScaleParts{1.0f, scale};
}

// The term of linear/decode.cuh in the low half and the scale in the high one, unless only one of
// them is needed and takes it all.
struct GroupWord {
  static constexpr bool IS_FLOAT =
      METHOD == Method::recoded || (KEEPS_UNITS && !WeightFormat::HAS_ZEROS);
  using Half = TypeIf<KEEPS_UNITS, float16, T>;
  uint32_t bits;

  __device__ static GroupWord of(float scale, int zero) {
    if (DECODES_SCALE<WeightFormat>) return {scale_term<WeightFormat>(scale)};
    if (IS_FLOAT) return {__float_as_uint(scale)};
    if (!WeightFormat::HAS_ZEROS) return {pack_pair<T>(scale, scale)};
    const uint32_t term = zero_term<WeightFormat>(zero);
    return {__byte_perm(term, pack_pair<Half>(scale, scale), 0x5410)};
  }

  __device__ ScaleParts parts() const {
    return split_scale(IS_FLOAT ? __uint_as_float(bits) : unpack_pair<Half>(bits).y);
  }

  // Both are pairs of T.
  __device__ uint32_t term() const {
    return DECODES_SCALE<WeightFormat> ? bits : __byte_perm(bits, 0, 0x1010);
  }
  __device__ uint32_t factor() const {
    if (KEEPS_UNITS) return pack_pair<T>(parts().factor, parts().factor);
    return WeightFormat::HAS_ZEROS ? __byte_perm(bits, 0, 0x3232) : bits;
  }
};
