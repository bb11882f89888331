// The gate that turns a projection into a logarithm of decay.
#pragma once

#include "common/activation.cuh"
#include "common/vector.cuh"

template <typename Element>
__device__ float load_float(const Element* address) {
  return to_float(load<1>(address)[0]);
}

__device__ inline float natural_exp(float x) { return exp2_approx(LOG2_E * x); }

// log(1 + exp(x)), to about 1e-5 of its size.
__device__ inline float softplus(float x) {
  constexpr float SERIES_BELOW = 1.0f / 32;  // where 1 + small starts to lose too much of small
  const float small = natural_exp(-fabsf(x));
  const float series = small * (1.0f - small * (0.5f - small * (1.0f / 3 - small * 0.25f)));
  return (x < 0.0f ? 0.0f : x) + (small < SERIES_BELOW ? series : LN_2 * log2_approx(1.0f + small));
}

__device__ inline float gated_log_decay(float a, float a_log, float dt_bias) {
  return -natural_exp(a_log) * softplus(a + dt_bias);
}
