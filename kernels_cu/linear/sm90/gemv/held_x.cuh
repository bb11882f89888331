// How the GEMV's consumers bring x to shared memory, once and whole.
//
// If the product NORMALIZES, x is rounded as `rmsnorm` does. FP8 becomes float16 in one instruction
// but bfloat16 in six, so with NARROWS_X it is x that changes its type. Each run is then divided by
// a power of two, which keeps every bit of the elements within 2^32 of its largest.
#pragma once

#include "common/ptx/sync.cuh"
#include "common/reduce.cuh"
#include "linear/norm_factor.cuh"
#include "linear/sm90/gemv/layout.cuh"

using XVector = Vector<T, NORM_VECTOR>;
constexpr int X_STRIDE = CONSUMER_THREADS * NORM_VECTOR;
constexpr int X_VECTORS = ceil_div(STEPS * STEP_DEPTH, X_STRIDE);

__device__ inline void sync_consumers() { barrier_sync(1, CONSUMER_THREADS); }
__device__ inline uint32_t x_column(int v) { return v * X_STRIDE + threadIdx.x * NORM_VECTOR; }

__device__ inline void read_row(XVector (&vectors)[X_VECTORS], const T* row, int depth) {
#pragma unroll
  for (int v = 0; v < X_VECTORS; ++v) {
    vectors[v] = x_column(v) < depth ? load<NORM_VECTOR>(row + x_column(v)) : XVector{};
  }
}

__device__ inline void normalize(XVector (&x)[X_VECTORS], const Problem& problem) {
  XVector weight[X_VECTORS];
  read_row(weight, problem.norm_weight, problem.depth);
  float squares = 0.0f;
#pragma unroll
  for (const XVector& vector : x) squares += sum_of_squares(vector);
  squares = reduce_lanes(squares, Sum{});
  if (lane_index() == 0) shared().squares[threadIdx.x / WARP_SIZE] = squares;
  sync_consumers();
  squares = 0.0f;
#pragma unroll
  for (const float of_warp : shared().squares) squares += of_warp;
  const float factor = norm_factor(problem, problem.x.values.data, squares);
#pragma unroll
  for (int v = 0; v < X_VECTORS; ++v) x[v] = normalized(x[v], factor, weight[v]);
}

// Puts the run's largest element in float16's highest binade. The whole warp must call it.
__device__ inline auto narrowed(const XVector& x, float& unit) {
  auto values = to_floats(x);
  float largest = 0x1p-111f;
#pragma unroll
  for (int i = 0; i < NORM_VECTOR; ++i) largest = fmaxf(largest, fabsf(values[i]));
  largest = fminf(reduce_lanes<RUN / NORM_VECTOR>(largest, Max{}), 0x1p127f);
  const uint32_t exponent = (__float_as_uint(largest) >> 23) - 15;
  unit = __uint_as_float(exponent << 23);
#pragma unroll
  for (int i = 0; i < NORM_VECTOR; ++i) values[i] *= __uint_as_float((254 - exponent) << 23);
  return from_floats<Held>(values);
}

__device__ inline void hold_x(const Problem& problem) {
  XVector x[X_VECTORS];
  read_row(x, reinterpret_cast<const T*>(problem.x.values.data), problem.depth);
  if constexpr (NORMALIZES) normalize(x, problem);
#pragma unroll
  for (int v = 0; v < X_VECTORS; ++v) {
    const uint32_t run = x_column(v) / RUN, column = x_column(v) % RUN;
    if (run >= X_RUNS) break;
    void* place = shared().x.at(run, column);
    if constexpr (NARROWS_X) {
      float unit;
      store(static_cast<Held*>(place), narrowed(x[v], unit));
      if (column == 0) shared().units[run] = unit;
    } else {
      store(static_cast<T*>(place), x[v]);
    }
  }
  sync_consumers();
}
