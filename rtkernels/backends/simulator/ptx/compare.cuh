// The host version of kernels_cu/common/ptx/compare.cuh.
#pragma once

inline float max_or_nan(float a, float b) { return isnan(a) || isnan(b) ? NAN : fmaxf(a, b); }
