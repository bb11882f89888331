// The activation functions, in float.
#pragma once

#include "common/ptx/approximate.cuh"
#include "common/types.cuh"

// The constants of clamped_swiglu, by default gpt-oss's.
struct Swiglu {
  float alpha = 1.702f;
  float beta = 1.0f;
  float limit = 7.0f;
};

__device__ inline float sigmoid(float x) { return rcp_approx(1.0f + exp2_approx(-LOG2_E * x)); }

// KIND is a member of the Python enum Activation (ops/activation.py), passed as a constant.
template <auto KIND>
__device__ float activate(float x, Swiglu swiglu = {}) {
  using Kind = decltype(KIND);
  if constexpr (KIND == Kind::silu) {
    return x * sigmoid(x);
  } else if constexpr (KIND == Kind::gelu) {
    constexpr float SQRT_HALF = 0.7071067811865476f;
    return 0.5f * x * (1.0f + erff(SQRT_HALF * x));
  } else if constexpr (KIND == Kind::sigmoid) {
    return sigmoid(x);
  } else if constexpr (KIND == Kind::quick_gelu) {
    return x * sigmoid(1.702f * x);
  } else if constexpr (KIND == Kind::clamped_swiglu) {
    x = x > swiglu.limit ? swiglu.limit : x;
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
    up = (fabsf(up) > swiglu.limit ? copysignf(swiglu.limit, up) : up) + swiglu.beta;
  }
  return activate<KIND>(gate, swiglu) * up;
}
