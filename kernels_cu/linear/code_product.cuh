// A warp's product of codes that the tensor cores take as they are, with nothing decoded.
//
// For block-scaled codes, the rest of the core sees four scales as one of 32 bits, for a group that
// is four times as long. It brings that word here untouched.
//
// Constants: CODE_MMA (none, or the instruction: int8, fp8 or block_scaled).
#pragma once

#include "common/ptx/narrow_mma.cuh"
#include "linear/run_reader.cuh"

constexpr int MMA_BYTES = 32;  // of each row
constexpr int MMA_CODES = 8 * MMA_BYTES / WeightFormat::BITS;
constexpr int WORD_SCALES = 4;

// Undoes prepare_weight.cu for this member's eight codes of a run. They are nibbles `member` and
// `member` + 4 of each of its words.
__device__ inline uint32_t in_plain_order(const uint8_t* run, uint32_t member) {
  const auto words = load<4>(reinterpret_cast<const uint32_t*>(run));
  const uint32_t bytes = 0x6240 + member / 2 * 0x1111, shift = member % 2 * 4;
  const uint32_t front = __byte_perm(words[0], words[1], bytes);
  const uint32_t back = __byte_perm(words[2], words[3], bytes);
  const uint32_t evens = __byte_perm(front, back, 0x5410), odds = __byte_perm(front, back, 0x7632);
  return (evens >> shift & 0x0F0F0F0F) | (odds << (4 - shift) & 0xF0F0F0F0);
}

template <typename Reader>
__device__ Fragment read_codes(const Reader& weights, int rows, int k) {
  const Place& place = weights.place;
  Fragment codes;
  if constexpr (WEIGHT_IS_PREPARED) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint8_t* run = weights.address(rows + i % 2 * 8, k + i / 2 * RUN, place.group, 0);
      codes[i] = in_plain_order(run, place.member);
    }
  } else {
    const uint32_t lane = place.lane;
    ldmatrix(codes.elements, weights.address(rows, k, lane % 16, lane / 16 * (MMA_CODES / 2)));
  }
  return codes;
}

template <typename Reader>
__device__ uint32_t scale_word(const Reader& reader, int rows, int k, uint32_t lane_row) {
  const auto& table = reader.table;
  const uint32_t own = table.index(reader.first_row + lane_row, reader.slice_k());
  return __float_as_uint(table.scale(own, table.index(rows, k)));
}

// Multiplies the MMA_CODES from k on.
template <typename Sums, typename Weights>
__device__ void multiply_codes(Sums& sums, const Weights& weights, const XReader& xs, int k) {
  const Place& place = xs.place;
  uint32_t x[TOKEN_MMAS][2];
#pragma unroll
  for (int t = 0; t < TOKEN_MMAS; ++t) {
    const uint32_t lane = place.lane;
    ldmatrix(x[t], xs.address(t * MMA_TOKENS, k, lane % 8, lane / 8 % 2 * (MMA_CODES / 2)));
  }
#pragma unroll
  for (int f = 0; f < FEATURE_MMAS; ++f) {
    const Fragment w = read_codes(weights, f * MMA_FEATURES, k);
#pragma unroll
    for (int t = 0; t < TOKEN_MMAS; ++t) {
      auto& part = sums[f].template part<MMA_TOKENS>(t);
      if constexpr (CODE_MMA == CodeMma::fp8) {
        mma_fp8<WeightCode, XCode>(part.entries, w.elements, x[t][0], x[t][1]);
      } else if constexpr (CODE_MMA == CodeMma::block_scaled) {
        constexpr int BLOCK = X_GROUP == 16 * WORD_SCALES ? 16 : 32;
        using Scale = TypeIf<BLOCK == 16, float8_e4m3fn, float8_e8m0fnu>;
        mma_block_scaled<WeightCode, XCode, Scale>(
            part.entries, w.elements, x[t][0], x[t][1],
            scale_word(weights, f * MMA_FEATURES, k, place.group + place.member % 2 * 8),
            scale_word(xs, t * MMA_TOKENS, k, place.group), k / BLOCK % WORD_SCALES);
      } else {
        mma<int8_t>(part, w, x[t][0], x[t][1]);
      }
    }
  }
}
