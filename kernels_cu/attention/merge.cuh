// Joins attention over disjoint sets of keys. The weight of a part is its softmax denominator.
#pragma once

#include "common/ptx/approximate.cuh"
#include "common/vector.cuh"

// A denominator, as sum * exp(peak). Its logarithm would lose the sum beside a large peak.
struct alignas(8) Mass {
  float peak = -INFINITY;
  float sum = 0.0f;

  __device__ bool is_empty() const { return sum == 0.0f; }
  __device__ float lse() const { return fmaf(log2_approx(sum), LN_2, peak); }
};

// N columns of one row's attention over some of its keys. Without keys, values mean nothing.
template <int N>
struct State {
  Vector<float, N> values = {};
  Mass mass = {};
};

template <int N, int PARTS>
__device__ State<N> merge(const State<N> (&parts)[PARTS]) {
  State<N> merged;
  auto& [peak, sum] = merged.mass;
#pragma unroll
  for (const State<N>& part : parts) {
    if (!part.mass.is_empty()) peak = fmaxf(peak, part.mass.peak);
  }
#pragma unroll
  for (const State<N>& part : parts) {
    const float weight = exp2_approx((part.mass.peak - peak) * LOG2_E) * part.mass.sum;
    if (part.mass.is_empty()) continue;
    sum += weight;
#pragma unroll
    for (int i = 0; i < N; ++i) merged.values[i] += weight * part.values[i];
  }
  if (merged.mass.is_empty()) return merged;
  const float inverse_sum = rcp_approx(sum);
#pragma unroll
  for (int i = 0; i < N; ++i) merged.values[i] *= inverse_sum;
  return merged;
}
