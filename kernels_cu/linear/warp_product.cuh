// One warp's part of one step: from tiles in shared memory, through registers, to its sums.
//
// Group scales go on in float32, after the products of a span are summed. So do float zero points:
//
//   sum (x - a) (w - b) = sum x w - a sum w - b (sum x - a n), for a span of n elements
#pragma once

#include "linear/code_product.cuh"

// Of one span, each operand's own sums, laid out as WarpSums. A product with ones makes them.
struct OperandSums {
  Accumulator<MMA_TOKENS> weights[FEATURE_MMAS];
  Accumulator<WARP_TOKENS> xs;
};

template <typename Format>
constexpr bool HAS_SPANS = SCALES_SUMS<Format> || SHIFTS_SUMS<Format>;
// FP8 sums are always promoted to float32 after a span, and block scales need none.
constexpr bool SUMS_SPANS =
    CODE_MMA == CodeMma::fp8 ||
    (CODE_MMA == CodeMma::none && (HAS_SPANS<XFormat> || HAS_SPANS<WeightFormat>));
constexpr int X_SPAN = HAS_SPANS<XFormat> ? SPAN<XFormat> : WARP_DEPTH;
constexpr int WEIGHT_SPAN = HAS_SPANS<WeightFormat> ? SPAN<WeightFormat> : WARP_DEPTH;
constexpr int SUM_SPAN = X_SPAN < WEIGHT_SPAN ? X_SPAN : WEIGHT_SPAN;
static_assert(CODE_MMA != CodeMma::fp8 || SUM_SPAN <= 128, "too long a sum for sm_89's 13 bits");

// Multiplies the run that starts at `first_k`, or the half of one if a span is no longer.
template <typename Sums, typename Weigh>
__device__ void multiply_run(Sums& sums, OperandSums& operand_sums, const WeightReader& weights,
                             const XReader& xs, int first_k, int slice_left, Weigh weigh) {
  constexpr uint32_t ONES = codes::powers_of_two<T>(0);
  const int k = first_k / RUN * RUN;
  const auto skips = [&](int half) { return SUM_SPAN < RUN && k + half * RUN / 2 != first_k; };
  Pairs x[TOKEN_MMAS], x_ones = {ONES, ONES, ONES, ONES};
  clear_past_depth(x_ones, xs.place.member, slice_left - k);
#pragma unroll
  for (int t = 0; t < TOKEN_MMAS; ++t) {
    read_x(x[t], xs, t * MMA_TOKENS, k);
    clear_past_depth(x[t], xs.place.member, slice_left - k);
#pragma unroll
    for (int p = 0; SHIFTS_SUMS<WeightFormat> && p < RUN_PAIRS; p += 2) {
      if (skips(p / 2)) continue;
      mma<T>(operand_sums.xs.part<MMA_TOKENS>(t), {uint4{ONES, ONES, ONES, ONES}}, x[t][p],
             x[t][p + 1]);
    }
  }
  weigh(x, k);
#pragma unroll
  for (int f = 0; f < FEATURE_MMAS; ++f) {
    Fragment w[2];
    read_weights(w, weights, f * MMA_FEATURES, k);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (skips(half)) continue;
#pragma unroll
      for (int t = 0; t < TOKEN_MMAS; ++t) {
        mma<T>(sums[f].template part<MMA_TOKENS>(t), w[half], x[t][2 * half], x[t][2 * half + 1]);
      }
      if (SHIFTS_SUMS<XFormat>) {
        mma<T>(operand_sums.weights[f], w[half], x_ones[2 * half], x_ones[2 * half + 1]);
      }
    }
  }
}

// `length` is how many elements of the span from k on lie within the depth.
__device__ inline void add_span(WarpSums& sums, const WarpSums& span_sums,
                                const OperandSums& operand_sums, const StepGroups& groups, int k,
                                float length) {
  const Place place;
  const auto& [weights, xs] = groups;
  const uint32_t own_weight = weights.index(place.feature_of(0, 0), place.slice * WARP_DEPTH);
  const uint32_t own_x = xs.index(place.token_of(0), place.slice * WARP_DEPTH);
#pragma unroll
  for (int f = 0; f < FEATURE_MMAS; ++f) {
#pragma unroll
    for (int e = 0; e < WARP_TOKENS / 2; ++e) {
      const int feature = weights.index(f * MMA_FEATURES + e / 2 % 2 * 8, k);
      const int token = xs.index(e / 4 * MMA_TOKENS + e % 2, k);
      float sum = span_sums[f][e], x_sum = operand_sums.xs[e];
      if (SHIFTS_SUMS<XFormat>) {
        sum -= xs.zero(own_x, token) * operand_sums.weights[f][e % 4];
        x_sum -= xs.zero(own_x, token) * length;
      }
      if (SHIFTS_SUMS<WeightFormat>) sum -= weights.zero(own_weight, feature) * x_sum;
      const float scale = weights.scale(own_weight, feature) * xs.scale(own_x, token);
      sums[f][e] = fmaf(sum, scale, sums[f][e]);
    }
  }
}

// `depth_left` counts from the start of the step. `weigh(x, k)` may change each run of x first.
template <typename Weigh>
__device__ void multiply_step(WarpSums& sums, const WeightTile& weight_tile, const XTile& x_tile,
                              const StepGroups& groups, Decoders& decoders, int depth_left,
                              Weigh weigh) {
  const Place place;
  const WeightReader weights{{weight_tile, groups.weights, place.feature}, decoders};
  const XReader xs{x_tile, groups.xs, place.token};
  const int slice_left = depth_left - int(xs.slice_k());
#pragma unroll
  for (int span = 0; span < WARP_DEPTH; span += SUM_SPAN) {
    WarpSums span_sums = {};
    OperandSums operand_sums = {};
#pragma unroll
    for (int k = span; k < span + SUM_SPAN; k += CODE_MMA == CodeMma::none ? RUN : MMA_CODES) {
      WarpSums& target = SUMS_SPANS ? span_sums : sums;
      if constexpr (CODE_MMA == CodeMma::none) {
        multiply_run(target, operand_sums, weights, xs, k, slice_left, weigh);
      } else {
        multiply_codes(target, weights, xs, k);
      }
    }
    const int length = min(max(slice_left - span, 0), SUM_SPAN);
    if (SUMS_SPANS) add_span(sums, span_sums, operand_sums, groups, span, length);
  }
}
