// From lossless weights in shared memory to the A operands of mmas, for either GEMM.
//
// They have the bits of the plain weight, in the same places. So the sums are the same too.
#pragma once

#include "common/accumulator.cuh"
#include "linear/problem.cuh"

__device__ inline const int* header_of(const Problem& problem, int batch, int feature) {
  return reinterpret_cast<const int*>(problem.weight.scale_address(batch, feature, 0));
}

// The grid's threads ask L2 for the list of escapes between them, or for its start if it is long.
__device__ inline void prefetch_escapes(const Problem& problem) {
  constexpr int SECTOR_PAIR_ENTRIES = 16;
  const uint32_t entry = (threadIdx.x * gridDim.x + blockIdx.x) * SECTOR_PAIR_ENTRIES;
  if (WeightFormat::IS_LOSSLESS && entry < problem.escapes.size) {
    prefetch_l2(problem.escapes.entries + entry);
  }
}

// A thread's two of 16 features, eight apart.
struct StripDecoder {
  lossless::RowDecoder rows[2];

  // The runs from k columns into the step at `step_k`. `locate(0 or 1, byte)` looks into that step.
  template <int MMAS, typename Locate>
  __device__ void read(Fragment (&operands)[MMAS], const EscapeList& list, Locate locate,
                       uint32_t step_k, uint32_t k) {
    const uint32_t member = threadIdx.x % lossless::MEMBERS;
    uint32_t pairs[2][2 * MMAS];
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const auto in_row = [&](uint32_t byte) { return locate(lower, byte); };
      rows[lower].widen(pairs[lower], in_row, k, member);
    }
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      rows[lower].restore(pairs[lower], list, step_k + k, member);
#pragma unroll
      for (int p = 0; p < 2 * MMAS; ++p) operands[p / 2][p % 2 * 2 + lower] = pairs[lower][p];
    }
  }
};
