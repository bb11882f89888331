// The largest value in each group of adjacent columns. A thread takes a run, and memory bounds the
// speed. A row's tops are padded with -inf to what its blocks cover.
//
// Constants: T (element type), VECTOR (elements per load).

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"
#include "sampling/run.cuh"

struct Params {
  Rows<const T> x;
  Rows<float> tops;
  int width;
  int group_shift;  // a group has 2^this runs, at most a warp's
};

extern "C" __global__ void __launch_bounds__(THREADS) group_tops(const __grid_constant__ Params p) {
  const uint32_t row_blocks = ceil_div(p.width, THREADS * RUN);
  const int row = blockIdx.x / row_blocks, index = blockIdx.x % row_blocks * THREADS + threadIdx.x;
  release_next_kernel();
  wait_for_prior_kernel();

  const Run run = load_run<VECTOR>(p.x.row(row), index * RUN, p.width);
  float top = run.values[0];
#pragma unroll
  for (int i = 1; i < RUN; ++i) top = fmaxf(top, run.values[i]);
  const int group_runs = 1 << p.group_shift;
  for (int distance = group_runs / 2; distance > 0; distance /= 2) {
    top = fmaxf(top, __shfl_xor_sync(FULL_WARP, top, distance));
  }
  if (index % group_runs == 0) store_word(p.tops.row(row) + (index >> p.group_shift), top);
}
