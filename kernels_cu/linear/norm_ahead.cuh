// An RMS norm of a single token, ahead of the portable GEMM's main loop.
//
// Every block normalizes the whole row into shared memory while its first weights arrive, and the
// loop then copies no x at all. Unlike linear/norm.cuh, that adds nothing to a loop that decoding
// already keeps busy. It rounds as `rmsnorm` does, so float16 is safe, and it allows split-K.
//
// Constants: NORM_STEPS (those that cover the depth, or 0 for no such norm).
#pragma once

#include "common/reduce.cuh"
#include "linear/norm_factor.cuh"
#include "linear/run_reader.cuh"

constexpr bool NORMALIZES_AHEAD = NORM_STEPS > 0;
static_assert(!NORMALIZES_AHEAD || X_ROWS == 1);

// Only a kernel that NORMALIZES_AHEAD spends memory on them.
__device__ inline XTile& normalized_x(int step) {
  __shared__ XTile steps[NORMALIZES_AHEAD ? NORM_STEPS : 1];
  return steps[step];
}

// By the whole block, which must synchronise before it multiplies. Past the depth it puts zeros.
template <typename Stored>
__device__ void normalize_x(const Problem& problem, const Stored* row) {
  constexpr int LENGTH = NORM_STEPS * STEP_DEPTH, STRIDE = THREADS * NORM_VECTOR;
  constexpr int VECTORS = NORMALIZES_AHEAD ? ceil_div(LENGTH, STRIDE) : 1;
  __shared__ float warp_sums[THREADS / WARP_SIZE];
  const auto column = [](int v) { return v * STRIDE + threadIdx.x * NORM_VECTOR; };

  Vector<T, NORM_VECTOR> x[VECTORS] = {}, weight[VECTORS] = {};
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    if (column(v) >= problem.depth) continue;
    x[v] = load<NORM_VECTOR>(reinterpret_cast<const T*>(row) + column(v));
    weight[v] = load<NORM_VECTOR>(problem.norm_weight + column(v));
  }
  float squares = 0.0f;
#pragma unroll
  for (const auto& vector : x) squares += sum_of_squares(vector);
  const float factor = norm_factor(problem, row, reduce_row<THREADS>(squares, Sum{}, warp_sums));

#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    if (column(v) >= LENGTH) continue;
    uint8_t* place = normalized_x(column(v) / STEP_DEPTH).at(0, column(v) % STEP_DEPTH * sizeof(T));
    store(reinterpret_cast<T*>(place), normalized(x[v], factor, weight[v]));
  }
}
