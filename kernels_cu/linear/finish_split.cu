// The reduction of split-K: adds the partial sums, always in the same order, and applies the
// epilogue. A thread makes OUT_VECTOR adjacent outputs.
//
// Constants: those of linear/problem.cuh, OUT_VECTOR.

#include "common/ptx/sync.cuh"
#include "linear/epilogue.cuh"

struct Params {
  Problem problem;
  Rows<const float> partials;  // [split, batch, token, feature]
  int splits;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    finish_split(const __grid_constant__ Params p) {
  const Problem& problem = p.problem;
  const uint32_t index = blockIdx.x * THREADS + threadIdx.x;
  const uint32_t row_vectors = problem.outputs / OUT_VECTOR;
  const int batch = blockIdx.y, token = index / row_vectors;
  const int output = index % row_vectors * OUT_VECTOR;
  release_next_kernel();
  wait_for_prior_kernel();
  if (token >= problem.tokens) return;

  OutputSums<OUT_VECTOR> sums = {};
#pragma unroll 4
  for (int split = 0; split < p.splits; ++split) {
    sums.add(p.partials.row(split, batch, token) + output, problem.outputs);
  }
  const int matrix = HAS_LAYER ? problem.layer.first_matrix() : batch;
  put_results(problem, problem.out.row(batch, token) + output,
              sums.results(problem, token_factor(problem, batch, token), matrix, output));
}
