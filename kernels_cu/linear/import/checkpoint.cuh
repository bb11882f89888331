// Reads the codes, zero points and scales of other libraries' weights, by feature and column.
//
// All store unsigned codes, with weight = (code - zero) * scale. With N features, K columns and G
// groups, and `/ w` for an axis that is packed into 32-bit words from the lowest bit up:
//
//   Source              qweight      zeros               scales
//   awq                 [K, N / w]   [G, N / w]          [G, N]    in the order 0 2 4 6 1 3 5 7
//   gptq, _v2 and _p    [K / w, N]   [G, N / w]          [G, N]    gptq stores zero - 1
//   compressed_tensors  [N, K / w]   [N / w, G]          [N, G]
//   qserve              mma tiles    [N]: zero * scale   [N]
//   qserve with groups  mma tiles    [G, N]: -zero * s   [N], times s from group_scales [G, N]
//   wint2               [K / 4, N]                       [N], times nibbles of group_scales
//
// WINT2 is the exception: its bytes stay as they are, for linear/wint2.cuh.
//
// Constants: SOURCE, PACKING, BITS, HAS_ZEROS, HAS_GROUP_SCALES; the types Word, Zero, SourceScale.
#pragma once

#include "common/arrays.cuh"
#include "common/vector.cuh"

constexpr int CODE_MASK = (1 << BITS) - 1;
constexpr int WORD_CODES = 32 / BITS;
constexpr int MIDDLE_CODE = 1 << (BITS - 1);

struct ZeroAndScale {
  int zero;
  float scale;
};

// `width` bits from `bit` on, of a run of words that lie `stride` apart. They may straddle two.
template <typename Element>
__device__ int field(const Element* words, int64_t stride, int64_t bit, int width) {
  const Element* word = words + bit / 32 * stride;
  const int shift = bit % 32;
  uint32_t bits = load_word<uint32_t>(word) >> shift;
  if (shift + width > 32) bits |= load_word<uint32_t>(word + stride) << (32 - shift);
  return bits & ((1 << width) - 1);
}

// Entry `index` of such a run. ops/linear/checkpoints.py describes the packings.
template <typename Element>
__device__ int unpack(const Element* words, int64_t stride, int64_t index) {
  if (PACKING == Packing::dense) return field(words, stride, index * BITS, BITS);
  if (PACKING == Packing::whole) {
    return field(words, stride, index / WORD_CODES * 32 + index % WORD_CODES * BITS, BITS);
  }
  int code = 0, low_bits = 0;
  for (int width = 8; width > 0; width /= 2) {
    if ((BITS & width) == 0) continue;
    const int64_t plane = index / 32 * BITS + low_bits;
    code |= field(words, stride, plane * 32 + index % 32 * width, width) << low_bits;
    low_bits += width;
  }
  return code;
}

__device__ inline int awq_position(int feature) {
  return feature / 8 * 8 + feature % 2 * 4 + feature % 8 / 2;
}

// Each array is a stack of matrices, and the grid's second axis picks one.
struct Checkpoint {
  Rows<const Word> qweight;
  Rows<const SourceScale> scales;
  Rows<const Zero> zeros;
  Rows<const int8_t> group_scales;
  int features;
  int columns;

  __device__ int code(int feature, int column) const {
    const int matrix = blockIdx.y;
    if constexpr (SOURCE == Source::awq) {
      return unpack(qweight.row(matrix, column), 1, awq_position(feature));
    } else if constexpr (SOURCE == Source::compressed_tensors) {
      return unpack(qweight.row(matrix, feature), 1, column);
    } else if constexpr (SOURCE == Source::qserve) {
      return qserve_code(feature, column);
    } else {
      return unpack(qweight.row(matrix) + feature, qweight.strides[1], column);
    }
  }

  __device__ ZeroAndScale group(int feature, int group) const {
    const int matrix = blockIdx.y;
    if constexpr (SOURCE == Source::qserve) {
      return qserve_group(feature, group);
    } else if constexpr (SOURCE == Source::wint2) {
      const uint8_t both = load_word<uint8_t>(group_scales.row(matrix, group / 2) + feature);
      return {0, (group % 2 ? both & 15 : both >> 4) * read(scales.row(matrix) + feature)};
    } else if constexpr (SOURCE == Source::compressed_tensors) {
      const int zero = HAS_ZEROS ? unpack(zeros.row(matrix) + group, zeros.strides[1], feature) : 0;
      return {zero, read(scales.row(matrix, feature) + group)};
    } else {
      const int zero = HAS_ZEROS ? zero_point(zeros.row(matrix, group), feature) : 0;
      return {zero, read(scales.row(matrix, group) + feature)};
    }
  }

 private:
  // GPTQ's first version takes 1 off each. Where they fill words, it does so by one subtraction
  // from the whole word, so a zero point of 0 has borrowed from the next.
  static __device__ int zero_point(const Zero* words, int feature) {
    if (SOURCE == Source::awq) return unpack(words, 1, awq_position(feature));
    if (SOURCE != Source::gptq) return unpack(words, 1, feature);
    if (32 % BITS != 0) return (unpack(words, 1, feature) + 1) & CODE_MASK;
    constexpr uint32_t ONES = 0xFFFFFFFF / CODE_MASK;
    const uint32_t word = load_word<uint32_t>(words + feature / WORD_CODES) + ONES;
    return word >> feature % WORD_CODES * BITS & CODE_MASK;
  }

  template <typename Element>
  static __device__ float read(const Element* address) {
    if constexpr (is_same<Element, int8_t> || is_same<Element, int32_t>) {
      return load_word<Element>(address);
    } else {
      return to_float(load<1>(address)[0]);
    }
  }

  // Tiles of 32 x 32 follow one another along the columns. In a tile, each of 32 lanes has 16
  // bytes: its B fragments for features 0 to 15 in the low halves, and for 16 to 31 in the high.
  __device__ int qserve_code(int feature, int column) const {
    const int64_t tile = int64_t(feature / 32) * (columns / 32) + column / 32;
    const int lane = feature % 8 * 4 + column % 16 / 4;
    const int64_t byte =
        tile * 512 + lane * 16 + column % 32 / 16 * 8 + feature % 16 / 8 * 4 + column % 4;
    const Word* row = qweight.row(blockIdx.y, byte / (columns / 2));
    return load_word<uint8_t>(row + byte % (columns / 2)) >> feature % 32 / 16 * 4 & CODE_MASK;
  }

  // QServe allows zero points between two codes, and we do not: those get a scale of NaN.
  __device__ ZeroAndScale qserve_group(int feature, int group) const {
    constexpr float FLOAT16_SLACK = 1.0f / 16;
    float scale = read(scales.row(blockIdx.y) + feature), zero;
    if constexpr (HAS_GROUP_SCALES) {
      const int position = feature / 32 * 32 + feature % 8 * 4 + feature % 32 / 8;
      const float factor = read(group_scales.row(blockIdx.y, group) + position);
      const uint8_t product = -int(read(zeros.row(blockIdx.y, group) + position));
      zero = product ? product / factor : 0.0f;
      scale *= factor;
    } else {
      const float product = read(zeros.row(blockIdx.y) + feature);
      zero = product ? product / scale : 0.0f;
    }
    const bool is_code = fabsf(zero - rintf(zero)) < FLOAT16_SLACK && zero > -1 && zero < 16.5f;
    return is_code ? ZeroAndScale{int(rintf(zero)), scale} : ZeroAndScale{0, NAN};
  }
};
