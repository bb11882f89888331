// Host versions of kernels_cu/common/ptx/approximate.cuh, more exact than the GPU's.
#pragma once

inline float exp2_approx(float x) { return exp2f(x); }

inline float log2_approx(float x) { return log2f(x); }

inline float rcp_approx(float x) { return 1.0f / x; }

inline float sin_approx(float x) { return sinf(x); }

inline float cos_approx(float x) { return cosf(x); }
