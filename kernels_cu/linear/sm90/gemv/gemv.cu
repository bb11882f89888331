// out = epilogue(x weight^T) for one token, on the GEMV.
//
// Constants: those of the included files.

#include "linear/sm90/gemv/core.cuh"

struct Params {
  Problem problem;
  bool constant_weight;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) gemv(const __grid_constant__ Params p) {
  const Problem& problem = p.problem;
  release_next_kernel();
  init_barriers();
  if constexpr (HAS_LAYER) wait_for_prior_kernel();
  const Share share = Share::of(problem);
  if (is_consumer()) {
    prefetch_small_arrays(problem, share);
    wait_for_prior_kernel();
    return consume(problem, share);
  }
  Producer producer(problem, share);
  producer.start(p.constant_weight);
  wait_for_prior_kernel();
  producer.finish();
  for_each_output(share, [&](int output, auto sums) {
    const auto results = sums().results(problem, 1.0f, share.matrix, output);
    put_results(problem, problem.out.data + output, results);
  });
}
