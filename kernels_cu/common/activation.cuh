// The activation functions, in float.
#pragma once

#include "common/ptx/approximate.cuh"
#include "common/types.cuh"

constexpr float LEAKY_SLOPE = 0.01f;
constexpr float QUICK_GELU_ALPHA = 1.702f;

// The constants of clamped_swiglu, by default gpt-oss's.
struct Swiglu {
  float alpha = QUICK_GELU_ALPHA;
  float beta = 1.0f;
  float limit = 7.0f;
};

__device__ inline float sigmoid(float x) { return rcp_approx(1.0f + exp2_approx(-LOG2_E * x)); }

// (1 + erf(x / sqrt 2)) / 2 to within 2e-7, at half the cost of erff. The polynomial is a minimax
// fit of the tail's base-2 logarithm, weighted by the tail, and falls all the way to -inf.
__device__ inline float normal_cdf(float x) {
  constexpr float COEFFICIENTS[] = {-9.86941586e-07f, 1.74701436e-05f, -8.60522487e-05f,
                                    -0.000362813269f, 0.00732997851f,  -0.0526561029f,
                                    -0.459165037f,    -1.15110898f,    -1.0f};
  float logarithm = COEFFICIENTS[0];
#pragma unroll
  for (int i = 1; i < 9; ++i) logarithm = fmaf(logarithm, fabsf(x), COEFFICIENTS[i]);
  const float tail = exp2_approx(logarithm);
  return x < 0.0f ? tail : 1.0f - tail;
}

// These two keep a NaN.
__device__ inline float at_most(float x, float limit) { return x > limit ? limit : x; }
__device__ inline float clipped(float x, float limit) {
  return fabsf(x) > limit ? copysignf(limit, x) : x;
}

// KIND is a member of the Python enum Activation (ops/activation.py), passed as a constant.
template <auto KIND>
__device__ float activate(float x, Swiglu swiglu = {}) {
  using Kind = decltype(KIND);
  if constexpr (KIND == Kind::silu) {
    return x * sigmoid(x);
  } else if constexpr (KIND == Kind::gelu) {
    return x * normal_cdf(x);
  } else if constexpr (KIND == Kind::sigmoid) {
    return sigmoid(x);
  } else if constexpr (KIND == Kind::relu) {
    return x < 0.0f ? 0.0f : x;
  } else if constexpr (KIND == Kind::relu2) {
    return x < 0.0f ? 0.0f : x * x;
  } else if constexpr (KIND == Kind::leaky_relu) {
    return x < 0.0f ? LEAKY_SLOPE * x : x;
  } else if constexpr (KIND == Kind::tanh) {
    return tanhf(x);
  } else if constexpr (KIND == Kind::quick_gelu) {
    return x * sigmoid(QUICK_GELU_ALPHA * x);
  } else if constexpr (KIND == Kind::clamped_swiglu) {
    x = at_most(x, swiglu.limit);
    return x * sigmoid(swiglu.alpha * x);
  } else {
    static_assert(KIND == Kind::gelu_tanh);
    // (1 + tanh(u)) / 2 = sigmoid(2 u), which loses nothing to cancellation where u is negative.
    constexpr float SQRT_8_OVER_PI = 1.5957691216057308f;
    return x * sigmoid(SQRT_8_OVER_PI * x * (1.0f + 0.044715f * x * x));
  }
}

template <auto KIND>
__device__ float apply_gate(float gate, float up, Swiglu swiglu = {}) {
  if constexpr (KIND == decltype(KIND)::clamped_swiglu) {
    up = clipped(up, swiglu.limit) + swiglu.beta;
  }
  return activate<KIND>(gate, swiglu) * up;
}

template <auto KIND>
__device__ float apply_limited_gate(float gate, float up, float limit) {
  Swiglu swiglu;
  swiglu.limit = limit;
  return apply_gate<KIND>(at_most(gate, limit), clipped(up, limit), swiglu);
}
