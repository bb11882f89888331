// find_cut.cuh with one block to a row.

#include "common/ptx/sync.cuh"
#include "sampling/find_cut.cuh"

struct Shared {
  CandidateStorage candidates;
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    find_cut(const __grid_constant__ Params p) {
  const int row = blockIdx.x;
  release_next_kernel();
  wait_for_prior_kernel();
  write_cut(p, row, p.filters[row], shared_memory<Shared>().candidates, OneBlock{});
}
