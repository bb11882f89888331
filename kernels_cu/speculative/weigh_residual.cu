// The mass of every chunk of each request's residual, or with RACES its best score. This is the
// only full read, of one row of each array, spread over all SMs; memory bounds its speed.
//
// Constants: those of residual.cuh and sampling/share.cuh.

#include "common/ptx/sync.cuh"
#include "common/reduce.cuh"
#include "sampling/share.cuh"
#include "speculative/residual.cuh"

struct Params {
  Residuals residuals;
  Rows<float> masses;  // [batch, chunks]
};

extern "C" __global__ void __launch_bounds__(THREADS)
    weigh_residual(const __grid_constant__ Params p) {
  const auto [request, first] = share_of_warp(blockIdx.x, p.residuals.num_chunks());
  release_next_kernel();
  wait_for_prior_kernel();

  const TypeIf<RACES, Max, Sum> combine = {};
  const Residual residual = p.residuals[request];
  for (int chunk = first; chunk < min(first + WARP_CHUNKS, p.residuals.num_chunks()); ++chunk) {
    const LaneValues weights = residual[chunk];
    float mass = weights[0];
#pragma unroll
    for (int i = 1; i < LANE_TOKENS; ++i) mass = combine(mass, weights[i]);
    mass = reduce_lanes(mass, combine);
    if (threadIdx.x % WARP_SIZE == 0) store_word(p.masses.row(request) + chunk, mass);
  }
}
