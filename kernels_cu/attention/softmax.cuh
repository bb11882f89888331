// Online softmax over a thread's two rows, each of which ROW_LANES share.
#pragma once

#include "attention/scores.cuh"
#include "common/ptx/compare.cuh"
#include "common/ptx/narrow.cuh"
#include "common/reduce.cuh"

constexpr float LOWEST = -0x1.FFFFFEp127f;  // stands for -inf where that would make a NaN

// By the whole warp, for factors that are mostly 1.
template <int COLUMNS>
__device__ void shrink_sums(Accumulator<COLUMNS>& sums, PerRow factors) {
  if (__any_sync(FULL_WARP, factors[0] != 1.0f || factors[1] != 1.0f)) sums.scale_rows(factors);
}

// Of each whole row of the tile, and at least LOWEST. Four chains of comparisons overlap, and so do
// the rows' shuffles.
template <bool KEEPS_NAN = false, int KEYS>
__device__ PerRow greatest_scores(const Accumulator<KEYS>& scores) {
  const auto greater = [](float a, float b) { return KEEPS_NAN ? max_or_nan(a, b) : fmaxf(a, b); };
  float chains[4] = {greater(scores[0], LOWEST), scores[1], greater(scores[2], LOWEST), scores[3]};
#pragma unroll
  for (int e = 4; e < scores.ENTRIES; ++e) chains[e % 4] = greater(chains[e % 4], scores[e]);
  PerRow greatest = {greater(chains[0], chains[1]), greater(chains[2], chains[3])};
#pragma unroll
  for (int distance = ROW_LANES / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (float& x : greatest.values) x = greater(x, __shfl_xor_sync(FULL_WARP, x, distance));
  }
  return greatest;
}

// A weight takes one fma(score, factor, -offset), where the offset is about greatest * factor, but
// rounded. To keep that rounding small, a factor that would take the product to 2^(BITS + 1) gives
// way to a power of two that leaves it above 2^BITS. Scores are then still told apart down to their
// own last bits. Without a branch, which would keep the two rows from overlapping.
template <int BITS>
__device__ float bounded_factor(float factor, float greatest) {
  constexpr uint32_t EXPONENT = 0x7F800000, OF_PRODUCT = (2 * 127 + BITS) * 0x800000u;
  const uint32_t bound = OF_PRODUCT - (__float_as_uint(greatest) & EXPONENT);
  return __uint_as_float(min(__float_as_uint(factor), bound));
}

struct Softmax {
  // Weights carry their values' scales, and float16 has no range for that: see `keep_in_range`.
  static constexpr bool HAS_UNITS = SCALES_EACH_VALUE && is_same<T, float16>;

  PerRow peak = {LOWEST, LOWEST};  // the base-2 logit whose weight is 1
  PerRow sum = {};                 // of this lane's weights, relative to the peak
  PerRow unit = {};                // in which the weighted values count, if HAS_UNITS

  // A sink is one more logit, without a value. Call this first, in one part of a split row.
  __device__ void start_with_sinks(const Problem& p, const QueryRow (&rows)[2]) {
    if (p.sinks.data == nullptr) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float logit = p.sinks[rows[row].place.head] * LOG2_E;
      if (logit == -infinity()) continue;
      peak[row] = logit;
      sum[row] = 1.0f / ROW_LANES;
    }
  }

  // The weight of a base-2 logit.
  __device__ float weight(int row, float logit) const { return exp2_approx(logit - peak[row]); }

  // Keeps the weight of this logit within 2^SLACK. Gives the factor by which earlier weighted
  // values must shrink, which with some slack is mostly 1.
  template <int SLACK>
  __device__ float raise_peak(int row, float logit) {
    const float old_peak = peak[row];
    if (SLACK == 0 ? logit > old_peak : logit - old_peak > SLACK) peak[row] = logit;
    const float shrink = weight(row, old_peak);
    sum[row] *= shrink;
    return shrink;
  }

  // Whether all of the warp's weights stay within 2^SLACK at the peaks that there are. It takes no
  // shuffles, and half the comparisons: the bits of positive scores order as integers, and Hopper
  // compares three of those at once. Negative scores count as 0, which errs on the safe side.
  template <int SLACK, int KEYS>
  __device__ bool peaks_hold(Accumulator<KEYS>& scores, PerRow factors) const {
    constexpr float EXACT_PEAKS = 0x1p20f;  // beyond which `bounded_factor` may be needed
    bool holds = true;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      int greatest = 0;
#pragma unroll
      for (int i = 0; i < scores.ROW_ENTRIES; ++i)
        greatest = max(greatest, __float_as_int(scores.in_row(row, i)));
      holds &= fmaf(__int_as_float(greatest), factors[row], -peak[row]) <= SLACK;
      holds &= peak[row] <= EXACT_PEAKS;
    }
    return __all_sync(FULL_WARP, holds);
  }

  // `raise_peak` for both rows' greatest scores. It sets the `factors` and `offsets` with which
  // `exponentiate` then weighs these.
  template <int SLACK, int KEYS>
  __device__ void raise_peaks(const Accumulator<KEYS>& scores, PerRow& factors, PerRow& offsets,
                              PerRow& shrink) {
    const PerRow greatest = greatest_scores(scores);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float logit = __fmul_rn(greatest[row], factors[row]);
      shrink[row] = raise_peak<SLACK>(row, logit);
      offsets[row] = peak[row];
      if constexpr (!MODIFIES_SCORES) {
        // float16 has room for 2^(SLACK + 4).
        factors[row] = bounded_factor<26>(factors[row], greatest[row]);
        offsets[row] = fmaf(greatest[row], factors[row], peak[row] - logit);
      }
    }
  }

  template <int KEYS>
  __device__ void exponentiate(Accumulator<KEYS>& scores, PerRow factors, PerRow offsets) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int i = 0; i < scores.ROW_ENTRIES; ++i) {
        float& score = scores.in_row(row, i);
        score = exp2_approx(fmaf(score, factors[row], -offsets[row]));
        sum[row] += score;
      }
    }
  }

  // Turns scores into weights, times the `value_scales` if each value has one. Gives the factors by
  // which earlier weighted values must shrink.
  template <int SLACK = 0, int KEYS>
  __device__ PerRow weigh(Accumulator<KEYS>& scores, const QueryRow (&rows)[2],
                          const float* value_scales) {
    PerRow factors = {rows[0].softmax_factor(), rows[1].softmax_factor()};
    PerRow offsets = peak, shrink = {1.0f, 1.0f};
    if (SLACK == 0 || !peaks_hold<SLACK>(scores, factors))
      raise_peaks<SLACK>(scores, factors, offsets, shrink);
    exponentiate(scores, factors, offsets);
    if (SCALES_EACH_VALUE) scale_keys(scores, value_scales);
    return HAS_UNITS ? keep_in_range(scores, shrink) : shrink;
  }

  // Counts weights in a unit that holds the greatest so far between 2^8 and 2^15. The unit takes
  // over the shrinking, until it has to grow.
  template <int KEYS>
  __device__ PerRow keep_in_range(Accumulator<KEYS>& weights, PerRow shrink) {
    const PerRow greatest = greatest_scores(weights);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float kept = unit[row] * shrink[row], wanted = clamp_scale(greatest[row] * 0x1p-8f);
      const bool grows = wanted > kept * 0x1p7f;
      unit[row] = grows ? wanted : kept;
      shrink[row] = grows ? kept * rcp_approx(wanted) : 1.0f;
    }
    weights.scale_rows({rcp_approx(unit[0]), rcp_approx(unit[1])});
    return shrink;
  }

  struct Totals {
    PerRow factors;  // that turn the weighted values into the result
    Mass masses[2];
  };

  __device__ Totals totals(float value_scale) const {
    Totals totals;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = reduce_lanes<ROW_LANES>(sum[row], Sum{});
      const float scale = HAS_UNITS ? unit[row] : value_scale;
      totals.factors[row] = total == 0.0f ? 0.0f : scale * rcp_approx(total);
      totals.masses[row] = {peak[row] * LN_2, total};
    }
    return totals;
  }
};
