// From sums over the depth to results: scales, bias, activation and gate, all in float32.
#pragma once

#include "common/activation.cuh"
#include "common/ptx/add_to_memory.cuh"
#include "common/vector.cuh"
#include "linear/problem.cuh"

struct FeatureFactors {
  float scale;
  float bias;
};

__device__ inline float token_factor(const Problem& problem, int batch, int token) {
  return problem.x.row_scale(batch, token);
}

__device__ inline FeatureFactors feature_factors(const Problem& problem, int batch, int feature) {
  const float bias = HAS_BIAS ? to_float(load<1>(problem.bias.row(batch) + feature)[0]) : 0.0f;
  return {problem.weight.row_scale(batch, feature), bias};
}

__device__ inline float finish(float sum, float token_factor, FeatureFactors feature) {
  const float scale = token_factor * feature.scale;
  return HAS_BIAS ? fmaf(sum, scale, feature.bias) : sum * scale;
}

// An output is activated(its finished sum), or if GATED, gated(its two finished sums).
__device__ inline float activated(float value) {
  return HAS_ACTIVATION ? activate<ACTIVATION>(value) : value;
}

__device__ inline float gated(const Problem& problem, float first, float second) {
  const float gate = UP_FIRST ? second : first, up = UP_FIRST ? first : second;
  if constexpr (HAS_GATE_LIMIT) return apply_limited_gate<ACTIVATION>(gate, up, problem.gate_limit);
  return apply_gate<ACTIVATION>(gate, up);
}

// A result that float16 cannot hold may still end in one that it can: once a residual is added, or
// in a later kernel, for which a product that KEEPS_OVERFLOW also stores it as a float.
constexpr bool MINDS_OVERFLOW = is_same<Out, float16> && (ACCUMULATES || KEEPS_OVERFLOW);

__device__ inline bool overflows(float result) {
  return MINDS_OVERFLOW && fabsf(result) >= 65520.0f;  // the least that rounds to infinity
}

template <int N>
__device__ void put_results(const Problem& problem, Out* out, const Vector<float, N>& results) {
  const auto rounded = from_floats<Out>(results);
  bool any_overflows = false;
#pragma unroll
  for (int i = 0; i < N; ++i) any_overflows |= overflows(results[i]);
  if constexpr (ACCUMULATES) {
    if constexpr (sizeof(Out) == 2 && N == 4) {
      if (!any_overflows) return add_two_pairs_to(out, rounded.words[0]);
    }
    const auto addends = to_floats(rounded);
    auto totals = to_floats(load<N>(out));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      totals[i] = __fadd_rn(totals[i], overflows(results[i]) ? results[i] : addends[i]);
    }
    store(out, from_floats<Out>(totals));
  } else {
    store(out, rounded);
    if (any_overflows) store(problem.overflow + (out - problem.out.data), results);
  }
}

// The sums behind N adjacent outputs of one token, from each half of the features if gated.
template <int N>
struct OutputSums {
  Vector<float, N> parts[OUTPUT_FEATURES];

  // Adds N floats from `first` on, and if gated N from `part_stride` further.
  __device__ void add(const float* first, int part_stride) {
#pragma unroll
    for (int part = 0; part < OUTPUT_FEATURES; ++part) {
      const auto addends = load<N>(first + part * part_stride);
#pragma unroll
      for (int i = 0; i < N; ++i) parts[part][i] += addends[i];
    }
  }

  __device__ void store_unfinished(float* first, int part_stride) const {
#pragma unroll
    for (int part = 0; part < OUTPUT_FEATURES; ++part)
      store(first + part * part_stride, parts[part]);
  }

  __device__ Vector<float, N> results(const Problem& problem, float token_factor, int batch,
                                      int first_output) const {
    Vector<float, N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const auto finished = [&](int part) {
        const int feature = part * problem.outputs + first_output + i;
        return finish(parts[part][i], token_factor, feature_factors(problem, batch, feature));
      };
      if constexpr (GATED) {
        values[i] = gated(problem, finished(0), finished(1));
      } else {
        values[i] = activated(finished(0));
      }
    }
    return values;
  }
};
