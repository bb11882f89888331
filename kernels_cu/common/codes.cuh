// Converts the codes of quantized arrays, in registers, on any GPU from sm_80 on.
//
// A Code is float8_e4m3fn, float8_e5m2, float4_e2m1, int8_t, int4_t or int2_t. Codes lie in a word
// from its lowest bits up. Decoding is exact. Encoding rounds to nearest even and saturates; NaN
// stays NaN in FP8, and becomes a zero in the types that have none.
#pragma once

#include "common/ptx/narrow.cuh"
#include "common/vector.cuh"

struct CodeType {
  int bits;
  float largest;
  int mantissa_bits;  // 0 in integers
  int exponent_bias;
};

// clang-format off
template <typename Code> constexpr CodeType CODE_TYPE = {};
template <> constexpr CodeType CODE_TYPE<float8_e4m3fn> = {8, 448.0f, 3, 7};
template <> constexpr CodeType CODE_TYPE<float8_e5m2> = {8, 57344.0f, 2, 15};
template <> constexpr CodeType CODE_TYPE<float4_e2m1> = {4, 6.0f, 1, 1};
template <> constexpr CodeType CODE_TYPE<int8_t> = {8, 127.0f};
template <> constexpr CodeType CODE_TYPE<int4_t> = {4, 7.0f};
template <> constexpr CodeType CODE_TYPE<int2_t> = {2, 1.0f};
template <> constexpr CodeType CODE_TYPE<int32_t> = {32};  // for decode and decode_one only
template <> constexpr CodeType CODE_TYPE<float12_e4m7> = {12};  // see quant/lossless/format.cuh

template <typename Code> constexpr int CODE_BITS = CODE_TYPE<Code>.bits;
template <typename Code> constexpr int CODES_PER_BYTE = 8 / CODE_BITS<Code>;
template <typename Code> constexpr float LARGEST_CODE = CODE_TYPE<Code>.largest;
template <typename Code> constexpr bool IS_INTEGER_CODE = CODE_TYPE<Code>.mantissa_bits == 0;
template <typename Code> constexpr bool IS_FP8 = CODE_BITS<Code> == 8 && !IS_INTEGER_CODE<Code>;
// clang-format on

// N codes, which fill whole bytes.
template <typename Code, int N>
using Codes = Vector<uint8_t, N * CODE_BITS<Code> / 8>;

namespace codes {

template <typename T>
constexpr int MANTISSA_BITS = is_same<T, float16> ? 10 : 7;
template <typename T>
constexpr int EXPONENT_BIAS = is_same<T, float16> ? 15 : 127;

__device__ constexpr uint32_t twice(uint32_t half) { return half * 0x10001; }

constexpr uint32_t SIGNS = 0x80008000;  // also a pair of -0, which adds nothing to any number

template <typename Code>
constexpr uint32_t SIGN_BIT = 1u << (CODE_BITS<Code> - 1);

template <typename T>
__device__ constexpr uint32_t powers_of_two(int exponent) {
  return twice((exponent + EXPONENT_BIAS<T>) << MANTISSA_BITS<T>);
}

// From 2^MANTISSA_BITS on, T's mantissa counts in ones. So a code put there needs one subtraction.
template <typename T, typename Code>
__device__ uint32_t integers_to_pair(uint32_t halves) {
  constexpr uint32_t SIGN_BITS = twice(SIGN_BIT<Code>);
  constexpr uint32_t BASE = powers_of_two<T>(MANTISSA_BITS<T>), ONES = powers_of_two<T>(0);
  if constexpr (CODE_BITS<Code> <= MANTISSA_BITS<T>) {
    const uint32_t biased = mask_and_flip(halves, twice(2 * SIGN_BIT<Code> - 1), BASE | SIGN_BITS);
    return fma_pair<T>(biased, ONES, SIGNS | BASE | SIGN_BITS);
  } else {
    // Seven bits fit a bfloat16. The sign bit turns what is subtracted from 128 into 256.
    const uint32_t biased = mask_and_flip(halves, twice(0x7F), BASE);
    return fma_pair<T>(biased, ONES, mask_and_flip(halves, SIGN_BITS, SIGNS | BASE));
  }
}

// Given a code's sign and its other bits in T's places, a multiplication corrects the exponent's
// bias, for subnormals too.
template <typename T, typename Code>
__device__ uint32_t rebias(uint32_t placed) {
  constexpr int SHORTFALL = EXPONENT_BIAS<T> - CODE_TYPE<Code>.exponent_bias;
  const uint32_t pair = fma_pair<T>(placed, powers_of_two<T>(SHORTFALL), SIGNS);
  if constexpr (is_same<Code, float8_e4m3fn>) {
    // NaN has come out as 480. This factor overflows that, but not 448, and infinity * 0 is NaN.
    constexpr uint32_t FACTOR =
        powers_of_two<T>(SHORTFALL - 1) | twice(1 << (MANTISSA_BITS<T> - 3));
    return fma_pair<T>(fma_pair<T>(pair, FACTOR, SIGNS), 0, pair);
  }
  return pair;
}

template <typename T, typename Code>
constexpr int PLACING_SHIFT = MANTISSA_BITS<T> - CODE_TYPE<Code>.mantissa_bits;
template <typename T, typename Code>
constexpr uint32_t MAGNITUDES = twice(SIGN_BIT<Code> - 1) << PLACING_SHIFT<T, Code>;

template <typename T>
__device__ uint32_t from_float16_pair(uint32_t pair) {
  if constexpr (is_same<T, float16>) return pair;
  const float2 floats = unpack_pair<float16>(pair);
  return __byte_perm(__float_as_uint(floats.x), __float_as_uint(floats.y), 0x7632);
}

// Decodes the code in the lowest bits of each half of a word, whatever the other bits hold.
template <typename T, typename Code>
__device__ uint32_t halves_to_pair(uint32_t halves) {
  if constexpr (IS_INTEGER_CODE<Code>) {
    return integers_to_pair<T, Code>(halves);
  } else if constexpr (is_same<Code, float8_e5m2>) {
    return from_float16_pair<T>(__byte_perm(halves, 0, 0x2404));
  } else {
    const uint32_t signs = SIGNS & (halves << (16 - CODE_BITS<Code>));
    const uint32_t placed =
        mask_and_flip(halves << PLACING_SHIFT<T, Code>, MAGNITUDES<T, Code>, signs);
    return rebias<T, Code>(placed);
  }
}

template <typename Code>
__device__ uint32_t encode_one(float x) {
  constexpr CodeType TYPE = CODE_TYPE<Code>;
  if constexpr (IS_INTEGER_CODE<Code>) {
    constexpr int LARGEST = int(TYPE.largest);
    return max(min(__float2int_rn(x), LARGEST), -LARGEST - 1) & ((1 << TYPE.bits) - 1);
  } else if constexpr (is_same<Code, float4_e2m1>) {
    // Against the magnitude, the code is the lowest of three lines. Adding 2^23 rounds each.
    constexpr float ROUNDER = 0x1p23f;
    const float magnitude = fmaxf(fabsf(x), 0.0f);  // drops NaN
    const float fine = fminf(fmaf(magnitude, 2.0f, ROUNDER), magnitude + (ROUNDER + 2));
    const float coarse = fminf(fmaf(magnitude, 0.5f, ROUNDER + 4), ROUNDER + 7);
    return (__float_as_uint(fminf(fine, coarse)) & 7) | (__float_as_uint(x) >> 28 & 8);
  } else {
    if (isnan(x)) return 0x7F;
    // Adding a float whose last bit is worth one step of the code rounds, and counts the steps.
    constexpr uint32_t LEAST_NORMAL = (128 - TYPE.exponent_bias) << 23;
    constexpr int DROPPED_BITS = 23 - TYPE.mantissa_bits;
    const float magnitude = fminf(fabsf(x), TYPE.largest);
    const uint32_t binade = max(__float_as_uint(magnitude) & 0x7F800000, LEAST_NORMAL);
    const uint32_t addend = binade + (DROPPED_BITS << 23);
    const uint32_t steps = __float_as_uint(__fadd_rn(magnitude, __uint_as_float(addend))) - addend;
    const uint32_t sign = __float_as_uint(x) >> 31 << (TYPE.bits - 1);
    return sign | (steps + ((binade - LEAST_NORMAL) >> DROPPED_BITS));
  }
}

}  // namespace codes

// Codes 2i and 2i + 1 of a word, as a pair of T: float16 or bfloat16.
template <typename T, typename Code>
__device__ uint32_t decode_pair(uint32_t word, int i) {
  using namespace codes;
  constexpr int BITS = CODE_BITS<Code>;
  if constexpr (is_same<Code, float8_e5m2>) {
    return from_float16_pair<T>(__byte_perm(word, 0, 0x1404 + 0x2020 * i));
  } else if constexpr (is_same<Code, float8_e4m3fn> && is_same<T, float16> &&
                       HAS_FP8_INSTRUCTIONS) {
    return cvt_float16_pair_from_e4m3(word, i);
  } else if constexpr (is_same<Code, float8_e4m3fn>) {
    const uint32_t shifted = widen_bytes(word, 2 * i) << PLACING_SHIFT<T, Code>;
    return rebias<T, Code>(shifted & (SIGNS | MAGNITUDES<T, Code>));
  } else if constexpr (BITS == 8) {
    return halves_to_pair<T, Code>(widen_bytes(word, 2 * i));
  } else {
    const int byte = 2 * i * BITS / 8, bit = 2 * i * BITS % 8;
    const uint32_t halves = __byte_perm(word >> bit, word >> (bit + BITS), 0x0400 + 0x0101 * byte);
    return halves_to_pair<T, Code>(halves);
  }
}

// Code i of a word's lower half and code i of its upper half, as a pair of T. For codes that share
// a byte this is quicker than decode_pair.
template <typename T, typename Code>
__device__ uint32_t decode_apart(uint32_t word, int i) {
  return codes::halves_to_pair<T, Code>(word >> i * CODE_BITS<Code>);
}

// `decode_pair` for a cache's codes. The way through float16 keeps NaN in no more instructions.
template <typename T, typename Code>
__device__ uint32_t widen_pair(uint32_t word, int i) {
  if constexpr (is_same<Code, float8_e4m3fn> && HAS_FP8_INSTRUCTIONS) {
    return codes::from_float16_pair<T>(decode_pair<float16, Code>(word, i));
  } else {
    return decode_pair<T, Code>(word, i);
  }
}

// Eight 8-bit codes as T.
template <typename T, typename Code>
__device__ uint4 widen_eight(const Vector<uint32_t, 2>& words) {
  const auto pair = [&](int i) { return widen_pair<T, Code>(words[i / 2], i % 2); };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// Code i of a word.
template <typename Code>
__device__ float decode_one(uint32_t word, int i) {
  if constexpr (is_same<Code, int32_t>) {
    return int32_t(word);
  } else {
    const float2 pair = unpack_pair<float16>(decode_pair<float16, Code>(word, i / 2));
    return i % 2 ? pair.y : pair.x;
  }
}

template <typename Code, int BYTES>
__device__ auto decode(const Vector<uint8_t, BYTES>& packed) {
  constexpr int N = BYTES * 8 / CODE_BITS<Code>, WORD_CODES = 32 / CODE_BITS<Code>;
  Vector<float, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    uint32_t word = packed.pairs[i / WORD_CODES];
    if constexpr (BYTES < 4) word = packed.words[0];
    values[i] = decode_one<Code>(word, i % WORD_CODES);
  }
  return values;
}

template <typename Code, int N>
__device__ Codes<Code, N> encode(const Vector<float, N>& values) {
  constexpr int BITS = CODE_BITS<Code>, WORD_CODES = 32 / BITS;
  uint32_t words[ceil_div(N, WORD_CODES)] = {};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    uint32_t bits = 0;
    if constexpr (!(IS_FP8<Code> && HAS_FP8_INSTRUCTIONS)) {
      bits = codes::encode_one<Code>(values[i]);
    } else if (i % 2 == 0) {
      bits = cvt_fp8_pair<Code>(values[i], N > 1 ? values[(i + 1) % N] : 0.0f);
    }
    words[i / WORD_CODES] |= bits << i % WORD_CODES * BITS;
  }
  Codes<Code, N> packed;
  if constexpr (N < WORD_CODES) {
    packed.words[0] = words[0];
  } else {
#pragma unroll
    for (int i = 0; i < N / WORD_CODES; ++i) packed.pairs[i] = words[i];
  }
  return packed;
}

// So that to_float and to_floats read scales of every type.
__device__ inline float to_float(float8_e4m3fn x) { return decode_one<float8_e4m3fn>(x.bits, 0); }

// The least scale, 2^-127, is subnormal: only multiply_with_subnormals tells it from zero.
__device__ inline float to_float(float8_e8m0fnu x) {
  return __uint_as_float(uint32_t(x.bits) << 23 | (x.bits == 0 || x.bits == 0xFF) << 22);
}
