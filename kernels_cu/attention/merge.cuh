// Joins attention over disjoint sets of keys. The weight of a part is exp(its log-sum-exp).
#pragma once

#include "common/ptx/approximate.cuh"
#include "common/vector.cuh"

// N columns of one row's attention over some of its keys. Without keys, values mean nothing.
template <int N>
struct State {
  Vector<float, N> values = {};
  float lse = -infinity();

  __device__ bool is_empty() const { return fabsf(lse) == infinity(); }
};

template <int N, int PARTS>
__device__ State<N> merge(const State<N> (&parts)[PARTS]) {
  float peak = -infinity();
#pragma unroll
  for (const State<N>& part : parts) {
    if (!part.is_empty()) peak = fmaxf(peak, part.lse);
  }
  State<N> merged;
  float sum = 0.0f;
#pragma unroll
  for (const State<N>& part : parts) {
    const float weight = exp2_approx((part.lse - peak) * LOG2_E);
    if (part.is_empty()) continue;
    sum += weight;
#pragma unroll
    for (int i = 0; i < N; ++i) merged.values[i] += weight * part.values[i];
  }
  if (sum == 0.0f) return merged;
  const float inverse_sum = rcp_approx(sum);
#pragma unroll
  for (int i = 0; i < N; ++i) merged.values[i] *= inverse_sum;
  merged.lse = peak + log2_approx(sum) * LN_2;
  return merged;
}
