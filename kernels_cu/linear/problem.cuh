// What every kernel of the family is told about a product (ops/linear/problem.py):
//
//   out[batch, token, :] = epilogue(x[batch, token, :] . weight[batch, feature, :])
//
// Tokens, features and depth are a GEMM's M, N and K.
// A gated product has two features per output: all the gates, then all the ups, or with UP_FIRST
// the other way round. If it ACCUMULATES, results are rounded to Out and then added to `out`.
//
// Constants: T (the 16-bit type that codes are decoded to), Out, Bias, HAS_BIAS, HAS_ACTIVATION,
// ACTIVATION, GATED, HAS_GATE_LIMIT, UP_FIRST, ACCUMULATES, NORMALIZES, KEEPS_OVERFLOW,
// HAS_LAYER, WEIGHT_IS_WINT2, WEIGHT_IS_PREPARED, and each operand's OperandFormat:
//   XCode, XScale, XZero, XGlobal, X_GROUP, X_HAS_ZEROS, X_HAS_GLOBAL_PER_ROW
//   WeightCode, WeightScale, WeightZero, WeightGlobal, WEIGHT_GROUP, WEIGHT_BLOCK_ROWS,
//   WEIGHT_HAS_ZEROS, WEIGHT_HAS_GLOBAL_PER_ROW
#pragma once

#include "common/arrays.cuh"
#include "common/codes.cuh"
#include "quant/lossless/format.cuh"

constexpr int OUTPUT_FEATURES = GATED ? 2 : 1;

// Code is T itself in an operand that is not quantized. A scale, and a zero point, serve
// BLOCK_ROWS rows by GROUP elements of the depth; a GROUP of 0 is the whole depth.
template <typename CodeT, typename ScaleT, typename ZeroT, typename GlobalT, int GROUP_SIZE,
          int ROWS, bool WITH_ZEROS, bool GLOBAL_PER_ROW>
struct OperandFormat {
  using Code = CodeT;
  using Scale = ScaleT;
  using Zero = ZeroT;
  using Global = GlobalT;
  static constexpr int GROUP = GROUP_SIZE;
  static constexpr int BLOCK_ROWS = ROWS;
  static constexpr bool HAS_ZEROS = WITH_ZEROS;
  static constexpr bool HAS_GLOBAL_PER_ROW = GLOBAL_PER_ROW;
  static constexpr bool IS_QUANTIZED = !is_same<Code, T>;
  static constexpr bool IS_LOSSLESS = is_same<Code, float12_e4m7>;
  static constexpr bool HAS_ROW_SCALES = IS_QUANTIZED && !IS_LOSSLESS && GROUP == 0;
  static constexpr int BITS = IS_QUANTIZED ? CODE_BITS<Code> : 16;
  using Stored = typename WidestWord<IS_QUANTIZED ? 1 : 2>::Type;
};

using XFormat =
    OperandFormat<XCode, XScale, XZero, XGlobal, X_GROUP, 1, X_HAS_ZEROS, X_HAS_GLOBAL_PER_ROW>;
using WeightFormat = OperandFormat<WeightCode, WeightScale, WeightZero, WeightGlobal, WEIGHT_GROUP,
                                   WEIGHT_BLOCK_ROWS, WEIGHT_HAS_ZEROS, WEIGHT_HAS_GLOBAL_PER_ROW>;

template <typename Format>
struct Operand {
  Rows<const typename Format::Stored> values;         // [batch, row, stored element]
  Rows<const typename Format::Scale> scales;          // [batch, block of rows, group, 1]
  Rows<const typename Format::Zero> zeros;            // likewise
  Rows<const typename Format::Global> global_scales;  // [batch, row, 1]
  float global_number;                                // if they are null

  __device__ static uint32_t group_of(uint32_t k) {
    if constexpr (Format::GROUP > 0) return k / Format::GROUP;
    return 0;
  }

  __device__ const auto* scale_address(int batch, uint32_t row, uint32_t k) const {
    return scales.row(batch, row / Format::BLOCK_ROWS, group_of(k));
  }

  __device__ const auto* zero_address(int batch, uint32_t row, uint32_t k) const {
    return zeros.row(batch, row / Format::BLOCK_ROWS, group_of(k));
  }

  // Element k of a row is (code - zero) * group_scale * row_scale.
  __device__ auto zero(int batch, int row, int k) const {
    return Format::HAS_ZEROS ? load_word<typename Format::Zero>(zero_address(batch, row, k)) : 0;
  }

  __device__ float group_scale(int batch, int row, int k) const {
    return Format::GROUP > 0 ? to_float(load<1>(scale_address(batch, row, k))[0]) : 1.0f;
  }

  __device__ float row_scale(int batch, int row) const {
    if (!Format::HAS_ROW_SCALES) return global_scale(batch, row);
    return global_scale(batch, row) * to_float(load<1>(scale_address(batch, row, 0))[0]);
  }

  __device__ float global_scale(int batch, int row) const {
    if (Format::HAS_GLOBAL_PER_ROW) return to_float(load<1>(global_scales.row(batch, row))[0]);
    if (!Format::IS_QUANTIZED || Format::IS_LOSSLESS) return 1.0f;
    return global_scales ? to_float(load<1>(global_scales.row(batch))[0]) : global_number;
  }
};

// Which part of a stack of weights and biases a product takes, if it HAS_LAYER. The kernel before
// may write the number, so nothing is known of the weights until that one ends.
struct Layer {
  Integers number;
  int64_t last;
  int64_t matrices;  // of each layer

  __device__ int first_matrix() const {
    return HAS_LAYER ? min(max(number[0], int64_t(0)), last) * matrices : 0;
  }
};

struct Problem {
  Operand<XFormat> x;
  Operand<WeightFormat> weight;
  Rows<const Bias> bias;  // [batch, feature]
  Rows<Out> out;          // [batch, token, output]
  int tokens;
  int outputs;
  int depth;
  Rows<const float> slopes;   // [batch, feature, 1], only for wint2.cuh
  Rows<const float> offsets;  // likewise
  const T* norm_weight;       // [depth], only for a norm of x
  float norm_eps;             // likewise
  float gate_limit;           // only if HAS_GATE_LIMIT
  float* overflow;     // laid out as `out`, only if the product KEEPS_OVERFLOW (epilogue.cuh)
  EscapeList escapes;  // only for lossless.cuh, whose scales are the rows' headers
  Layer layer;
};
