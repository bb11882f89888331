// out[token] = sum over j of weights[token, j] * y[row of choice j], added in the order of j.
//
// A thread makes VECTOR adjacent elements, and has several rows on their way at once. Memory bounds
// the speed. If IS_SORTED, `choices` holds the rows. If not, it holds the experts, and y has a row
// for every choice.
//
// Constants: T, Weight, Residual, Out, HAS_OVERFLOW, VECTOR, IS_SORTED, and those of
// moe/choices.cuh.

#include "common/ptx/sync.cuh"
#include "common/vector.cuh"
#include "moe/choices.cuh"

constexpr int ROWS_IN_FLIGHT = 8;

struct Params {
  Rows<const T> y;
  Choices choices;
  Rows<const Weight> weights;     // null for ones
  Rows<const Residual> residual;  // or null
  Rows<Out> out;
  IndexDivisor row_blocks;
  int width;
  Rows<const float> overflow;  // if HAS_OVERFLOW, the true value wherever y holds an infinity
};

__device__ void restore_overflow(const Params& p, int row, int column,
                                 Vector<float, VECTOR>& values) {
#pragma unroll
  for (int e = 0; e < VECTOR; ++e) {
    if (isinf(values[e])) values[e] = load_word<float>(p.overflow.row(row) + column + e);
  }
}

__device__ void add_rows(const Params& p, int token, int first, int column,
                         Vector<float, VECTOR>& sums) {
  const int top_k = p.choices.top_k.value;
  int rows[ROWS_IN_FLIGHT];
  float weights[ROWS_IN_FLIGHT];
#pragma unroll
  for (int i = 0; i < ROWS_IN_FLIGHT; ++i) {
    const int j = min(first + i, top_k - 1), choice = token * top_k + j, index = p.choices[choice];
    rows[i] = first + i >= top_k || index < 0 ? -1 : IS_SORTED ? index : choice;
    weights[i] = p.weights ? to_float(load<1>(p.weights.row(token) + j)[0]) : 1.0f;
  }
  Vector<T, VECTOR> values[ROWS_IN_FLIGHT] = {};
#pragma unroll
  for (int i = 0; i < ROWS_IN_FLIGHT; ++i) {
    if (rows[i] >= 0) values[i] = load<VECTOR>(p.y.row(rows[i]) + column);
  }
#pragma unroll
  for (int i = 0; i < ROWS_IN_FLIGHT; ++i) {
    auto floats = to_floats(values[i]);
    if (HAS_OVERFLOW) restore_overflow(p, rows[i], column, floats);
    const float weight = rows[i] >= 0 ? weights[i] : 0.0f;  // a skipped choice's may be NaN
#pragma unroll
    for (int e = 0; e < VECTOR; ++e) sums[e] = fmaf(weight, floats[e], sums[e]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    moe_combine(const __grid_constant__ Params p) {
  const int token = p.row_blocks.quotient(blockIdx.x);
  const int column = (p.row_blocks.remainder(blockIdx.x) * THREADS + threadIdx.x) * VECTOR;
  release_next_kernel();
  wait_for_prior_kernel();
  if (column >= p.width) return;

  Vector<float, VECTOR> sums = {};
  if (p.residual) sums = to_floats(load<VECTOR>(p.residual.row(token) + column));
  for (int first = 0; first < p.choices.top_k.value; first += ROWS_IN_FLIGHT) {
    add_rows(p, token, first, column, sums);
  }
  store(p.out.row(token) + column, from_floats<Out>(sums));
}
