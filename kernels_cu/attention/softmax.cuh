// Online softmax over a thread's two rows, in the layout of scores.cuh. Four lanes share a row.
#pragma once

#include "attention/scores.cuh"
#include "common/ptx/narrow.cuh"
#include "common/reduce.cuh"

constexpr int ROW_LANES = 4;

// A number for each of a thread's two rows.
struct PerRow {
  float values[2];

  __device__ float& operator[](int row) { return values[row]; }
  __device__ float operator[](int row) const { return values[row]; }
};

template <int BLOCKS>
__device__ void scale_rows(float (&tile)[BLOCKS][4], PerRow factors) {
#pragma unroll
  for (int block = 0; block < BLOCKS; ++block) {
#pragma unroll
    for (int i = 0; i < 4; ++i) tile[block][i] *= factors[i / 2];
  }
}

// By the whole warp, for factors that are mostly 1.
template <int BLOCKS>
__device__ void shrink_sums(float (&sums)[BLOCKS][4], PerRow factors) {
  if (__any_sync(FULL_WARP, factors[0] != 1.0f || factors[1] != 1.0f)) scale_rows(sums, factors);
}

// A tile as wgmma takes it.
template <int BLOCKS>
__device__ auto flat(float (&tile)[BLOCKS][4]) -> float (&)[4 * BLOCKS] {
  return reinterpret_cast<float (&)[4 * BLOCKS]>(tile);
}

// The weights of one step of 16 keys, as a product's first operand.
template <typename Element, int BLOCKS>
__device__ void round_weights(uint32_t (&pairs)[4], const float (&weights)[BLOCKS][4], int step) {
#pragma unroll
  for (int m = 0; m < 4; ++m) {
    const float* pair = weights[2 * step + m / 2] + m % 2 * 2;
    pairs[m] = pack_pair<Element>(pair[0], pair[1]);
  }
}

// Of each whole row of the tile. Four chains of comparisons overlap, and so do the rows' shuffles.
template <int BLOCKS>
__device__ PerRow greatest_scores(const float (&scores)[BLOCKS][4]) {
  float chains[4] = {scores[0][0], scores[0][1], scores[0][2], scores[0][3]};
#pragma unroll
  for (int block = 1; block < BLOCKS; ++block) {
#pragma unroll
    for (int i = 0; i < 4; ++i) chains[i] = fmaxf(chains[i], scores[block][i]);
  }
  PerRow greatest = {fmaxf(chains[0], chains[1]), fmaxf(chains[2], chains[3])};
#pragma unroll
  for (int distance = ROW_LANES / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (float& x : greatest.values) x = fmaxf(x, __shfl_xor_sync(FULL_WARP, x, distance));
  }
  return greatest;
}

struct Softmax {
  PerRow peak = {-infinity(), -infinity()};  // the base-2 logit whose weight is 1
  PerRow sum = {};                           // of this lane's weights, relative to the peak

  // A sink is one more logit, without a value. Call this first, in one part of a split row.
  __device__ void start_with_sinks(const Problem& p, const QueryRow (&rows)[2]) {
    if (p.sinks == nullptr) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      peak[row] = load_word<float>(p.sinks + rows[row].place.head) * LOG2_E;
      sum[row] = peak[row] > -infinity() ? 1.0f / ROW_LANES : 0.0f;
    }
  }

  // The weight of a base-2 logit.
  __device__ float weight(int row, float logit) const { return exp2_approx(logit - offset(row)); }
  __device__ float offset(int row) const { return peak[row] == -infinity() ? 0.0f : peak[row]; }

  // Keeps the weight of this logit within 2^SLACK. Gives the factor by which earlier weighted
  // values must shrink, which with some slack is mostly 1.
  template <int SLACK>
  __device__ float raise_peak(int row, float logit) {
    const float old_peak = peak[row];
    if (logit > old_peak + SLACK) peak[row] = logit;
    const float shrink = weight(row, old_peak);
    sum[row] *= shrink;
    return shrink;
  }

  // Turns scores into weights. Gives the factors of `raise_peak`.
  template <int SLACK = 0, int BLOCKS>
  __device__ PerRow weigh(float (&scores)[BLOCKS][4], const QueryRow (&rows)[2]) {
    const PerRow greatest = greatest_scores(scores);
    PerRow shrink;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float factor = rows[row].softmax_factor();
      shrink[row] = raise_peak<SLACK>(row, __fmul_rn(greatest[row], factor));
#pragma unroll
      for (auto& block : scores) {
#pragma unroll
        for (int i = 2 * row; i < 2 * row + 2; ++i) {
          block[i] = exp2_approx(fmaf(block[i], factor, -offset(row)));
          sum[row] += block[i];
        }
      }
    }
    return shrink;
  }

  struct Totals {
    PerRow factors;  // that turn the weighted values into the result
    PerRow lse;      // the natural log-sum-exp
  };

  __device__ Totals totals(float value_scale) const {
    Totals totals;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = reduce_lanes<ROW_LANES>(sum[row], Sum{});
      totals.factors[row] = total == 0.0f ? 0.0f : value_scale * rcp_approx(total);
      totals.lse[row] = (peak[row] + log2_approx(total)) * LN_2;
    }
    return totals;
  }

  // Divides the weighted values by their weights' sum, and gives the log-sum-exp.
  template <int BLOCKS>
  __device__ PerRow finish(float (&values)[BLOCKS][4], float value_scale) const {
    const auto [factors, lse] = totals(value_scale);
    scale_rows(values, factors);
    return lse;
  }
};
