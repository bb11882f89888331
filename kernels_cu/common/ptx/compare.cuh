// A maximum that keeps NaN, at the cost of one that drops it.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#floating-point-instructions-max
#pragma once

__device__ inline float max_or_nan(float a, float b) {
  asm("max.ftz.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
