// Which weights a row's window holds, and their codes.
#pragma once

#include "quant/lossless/format.cuh"

namespace lossless {

// A weight is its code times 2^shift, and that factor must itself be a bfloat16.
constexpr int SHIFTS = 128;
constexpr int MANTISSA_BITS = codes::MANTISSA_BITS<bfloat16>;
constexpr int LARGEST_EXPONENT = 15;  // of a code, with its bias

// What measure_rows.cu finds for a row, and place_lists.cu completes.
enum Survey { SHIFT, ESCAPES, LIST_START };

struct Weight {
  static constexpr uint32_t SIGN = 0x8000, ONE = 1 << MANTISSA_BITS;
  uint32_t bits;

  __device__ static Weight at(const bfloat16* row, int column) {
    return {load_word<uint16_t>(row + column)};
  }

  // The weight has a code under every shift from the least to the greatest.
  __device__ int least_shift() const { return max(exponent() - LARGEST_EXPONENT, 0); }
  __device__ int greatest_shift() const {
    if (exponent() == 0) return bits & ~SIGN ? -1 : SHIFTS - 1;  // subnormal results may be flushed
    return min(exponent() - 1 + __ffs(significand()) - 1, SHIFTS - 1);
  }
  __device__ bool escapes(int shift) const {
    return shift < least_shift() || shift > greatest_shift();
  }

  __device__ uint32_t code(int shift) const {
    if (escapes(shift)) return 0;
    if (exponent() == 0) return bits;
    if (exponent() > shift) return bits - shift * ONE;
    return (bits & SIGN) | significand() >> (shift + 1 - exponent());
  }

 private:
  __device__ int exponent() const { return (bits & ~SIGN) / ONE; }
  __device__ uint32_t significand() const { return ONE | bits % ONE; }
};

}  // namespace lossless
