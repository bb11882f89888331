// Products with so few features that their operands go from global memory straight to registers.
//
// A sum does not mind the order of its terms. So the four lanes that share a row each load a run of
// 8 adjacent elements, and the tensor cores take those 32 as two steps, in whatever order they lie.
#pragma once

#include "common/accumulator.cuh"

constexpr int RUN = 8, RUN_STEP = ROW_LANES * RUN;
constexpr int RUN_ROWS = WARP_SIZE / ROW_LANES;  // that a warp loads at once

template <typename Element>
using Run = Vector<Element, RUN>;

__device__ inline int run_row() { return lane_index() / ROW_LANES; }
__device__ inline int run_start() { return lane_index() % ROW_LANES * RUN; }

// Zeros from `end` on, and if there is no row. The row is aligned to PIECE elements.
template <int PIECE, typename Element>
__device__ Run<Element> load_run(const Element* row, int start, int end) {
  return load_in_pieces<RUN, PIECE>(row + start, row ? end - start : 0);
}

template <int PIECE, typename Element>
__device__ void store_run(Element* row, int start, int end, const Run<Element>& run) {
  store_in_pieces<PIECE>(row + start, run, end - start);
}

template <typename Element>
__device__ void add_multiple(Run<float>& sums, float factor, const Run<Element>& run) {
  const Run<float> values = to_floats(run);
#pragma unroll
  for (int i = 0; i < RUN; ++i) sums[i] = fmaf(factor, values[i], sums[i]);
}

// The left side of one step, from two pairs of each run.
template <typename Half, int N>
__device__ Fragment fragment_of(const Vector<Half, N>& upper, const Vector<Half, N>& lower,
                                int pair) {
  Fragment a;
#pragma unroll
  for (int i = 0; i < 4; ++i) a[i] = (i % 2 ? lower : upper).pairs[pair + i / 2];
  return a;
}

// sums += a b^T over one RUN_STEP, for the upper and lower 8 rows of a, and 8 rows of b.
template <typename Half>
__device__ void multiply_runs(Accumulator<RUN_ROWS>& sums, const Run<Half>& upper,
                              const Run<Half>& lower, const Run<Half>& b) {
#pragma unroll
  for (int pair = 0; pair < RUN / 2; pair += 2) {
    mma<Half>(sums, fragment_of(upper, lower, pair), b.pairs[pair], b.pairs[pair + 1]);
  }
}

// A run of any floats as a sum of bfloat16 runs, each of which has their next 8 bits.
template <typename Element>
struct Terms {
  static constexpr int COUNT = is_same<Element, float> ? 3 : is_same<Element, float16> ? 2 : 1;

  Run<bfloat16> terms[COUNT];

  __device__ explicit Terms(const Run<Element>& run) {
    if constexpr (COUNT == 1) {
      terms[0] = run;
    } else {
      Run<float> rest = to_floats(run);
#pragma unroll
      for (auto& term : terms) {
        term = from_floats<bfloat16>(rest);
        const Run<float> taken = to_floats(term);
#pragma unroll
        for (int i = 0; i < RUN; ++i) rest[i] -= taken[i];
      }
    }
  }
};

// As multiply_runs, to the precision of float32. Tensor cores truncate their sums, so the smallest
// terms come first, and the running total is kept away from them.
template <typename A, typename B>
__device__ void multiply_terms(Accumulator<RUN_ROWS>& sums, const Terms<A>& upper,
                               const Terms<A>& lower, const Terms<B>& b) {
  Accumulator<RUN_ROWS> step = {};
#pragma unroll
  for (int order = Terms<float>::COUNT - 1; order >= 0; --order) {
#pragma unroll
    for (int i = 0; i < Terms<A>::COUNT; ++i) {
      const int j = order - i;
      if (j >= 0 && j < Terms<B>::COUNT)
        multiply_runs(step, upper.terms[i], lower.terms[i], b.terms[j]);
    }
  }
#pragma unroll
  for (int e = 0; e < step.ENTRIES; ++e) sums[e] += step[e];
}
