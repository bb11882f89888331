// From lossless weights in shared memory to the A operands of two mmas, for either GEMM.
//
// They have the bits of the plain weight, in the same places. So the sums are the same too.
#pragma once

#include "common/accumulator.cuh"
#include "linear/problem.cuh"

__device__ inline const int* header_of(const Problem& problem, int batch, int feature) {
  return reinterpret_cast<const int*>(problem.weight.scale_address(batch, feature, 0));
}

// A thread's two of 16 features, eight apart.
struct StripDecoder {
  lossless::RowDecoder rows[2];

  // The run k columns into the step at `step_k`. `locate(0 or 1, byte)` looks into that step.
  template <typename Locate>
  __device__ void read(Fragment (&operands)[2], const EscapeList& list, Locate locate,
                       uint32_t step_k, uint32_t k) {
    const uint32_t member = threadIdx.x % lossless::MEMBERS;
    lossless::RunCodes runs[2];
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const auto in_row = [&](uint32_t byte) { return locate(lower, byte); };
      runs[lower] = lossless::RunCodes::read(in_row, k, member);
    }
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      uint32_t pairs[4];
      rows[lower].decode(pairs, runs[lower], list, step_k + k, member);
#pragma unroll
      for (int p = 0; p < 4; ++p) operands[p / 2][p % 2 * 2 + lower] = pairs[p];
    }
  }
};
