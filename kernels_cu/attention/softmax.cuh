// Online softmax over a thread's two rows, in the layout of scores.cuh. Four lanes share a row.
#pragma once

#include "attention/scores.cuh"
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

struct Softmax {
  PerRow peak = {-infinity(), -infinity()};  // the greatest base-2 logit so far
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

  // Turns scores into weights. Gives the factors by which earlier weighted values must shrink.
  template <int BLOCKS>
  __device__ PerRow weigh(float (&scores)[BLOCKS][4], const QueryRow (&rows)[2]) {
    PerRow shrink;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float greatest = -infinity();
#pragma unroll
      for (auto& block : scores)
        greatest = fmaxf(greatest, fmaxf(block[2 * row], block[2 * row + 1]));
      const float factor = rows[row].softmax_factor();
      const float new_peak = fmaxf(peak[row], reduce_lanes<ROW_LANES>(greatest, Max{}) * factor);
      const float offset = new_peak == -infinity() ? 0.0f : new_peak;
      shrink[row] = exp2_approx(peak[row] - offset);
      peak[row] = new_peak;
      sum[row] *= shrink[row];
#pragma unroll
      for (auto& block : scores) {
#pragma unroll
        for (int i = 2 * row; i < 2 * row + 2; ++i) {
          block[i] = exp2_approx(fmaf(block[i], factor, -offset));
          sum[row] += block[i];
        }
      }
    }
    return shrink;
  }

  // Divides the weighted values by their weights' sum, and gives the natural log-sum-exp.
  template <int BLOCKS>
  __device__ PerRow finish(float (&values)[BLOCKS][4], float value_scale) const {
    PerRow factors, lse;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = reduce_lanes<ROW_LANES>(sum[row], Sum{});
      factors[row] = total == 0.0f ? 0.0f : value_scale * rcp_approx(total);
      lse[row] = (peak[row] + log2_approx(total)) * LN_2;
    }
    scale_rows(values, factors);
    return lse;
  }
};
