// Division by a number that is only known at launch, in three instructions.
#pragma once

#include "common/types.cuh"

// Filled by `divisor` in ops/tiling.py. Dividends are not negative.
struct IndexDivisor {
  int value;
  uint32_t multiplier;
  int shift;

  __device__ int quotient(int n) const { return (__umulhi(n, multiplier) + n) >> shift; }
  __device__ int remainder(int n) const { return n - quotient(n) * value; }
};
