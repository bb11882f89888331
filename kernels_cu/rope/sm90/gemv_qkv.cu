// A QKV projection of one token on the GEMV, whose epilogue is rope and the cache write.
//
// Constants: those of the included files.

#include "linear/sm90/gemv/core.cuh"
#include "rope/qkv_epilogue.cuh"

struct Params {
  Problem problem;  // its `out` is null
  bool constant_weight;
  Heads heads;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    gemv_qkv(const __grid_constant__ Params p) {
  const Problem& problem = p.problem;
  release_next_kernel();
  init_barriers();
  if constexpr (HAS_LAYER) wait_for_prior_kernel();
  const Paired<Share> share = {Share::of(problem)};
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
    const Destination to = Destination::of(p.heads, 0, output);
    finish_channels(problem, p.heads, to, sums().parts[0], 1.0f);
  });
}
