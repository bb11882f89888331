// The product of shrink.cuh for few rows, whose operands go straight to registers. Latency bounds
// the speed.
//
// Constants: those of shrink.cuh.

#include "common/ptx/sync.cuh"
#include "lora/shrink.cuh"

constexpr int STEPS_IN_FLIGHT = 8;
static_assert(ROW_RUNS == 1 && FEATURE_TILES == 1);

struct Shared {
  WarpSums sums;
};

// The prior kernel may yet change the ids, which only spoils the guess. A warp takes a row.
__device__ void prefetch_weights(const Params& p, const Group& group, Entries entries) {
  constexpr int LINE = 128 / sizeof(Weight);
  static_assert(WARPS == FEATURES);
  const int row = own_warp();
  if (entries.first + row >= group.rank) return;
  const Weight* weights = entries.weights(p, group, row);
  for (int k = lane_index() * LINE; k < p.depth; k += WARP_SIZE * LINE) prefetch_l2(weights + k);
}

__device__ Sums multiply(const Params& p, const Group& group, Entries entries) {
  const T* x = p.x.row(group.rows[0]);
  const Weight* weights = entries.weights(p, group, run_row());
  const int x_end = group.has(0) ? p.depth : 0;
  const int weights_end = entries.first + run_row() < group.rank ? p.depth : 0;
  Sums sums;
  for (int k = own_warp() * RUN_STEP; k < p.depth; k += STEPS_IN_FLIGHT * BLOCK_STEP) {
    Operands steps[STEPS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < STEPS_IN_FLIGHT; ++i) {
      const int start = k + run_start() + i * BLOCK_STEP;
      steps[i].rows[0] = load_in_pieces<RUN, PIECE>(x + start, x_end - start);
      steps[i].weights[0] = load_in_pieces<RUN, PIECE>(weights + start, weights_end - start);
    }
#pragma unroll
    for (const Operands& step : steps) sums.add(step);
  }
  return sums;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    lora_shrink(const __grid_constant__ Params p) {
  const Entries entries(p);
  release_next_kernel();
  p.adapters.for_own_groups([&](const Group& group) { prefetch_weights(p, group, entries); });
  wait_for_prior_kernel();

  p.adapters.for_own_groups([&](const Group& group) {
    if (entries.first >= group.rank) return;
    Sums sums = multiply(p, group, entries);
    write_low(p, group, entries, sums, shared_memory<Shared>().sums);
  });
}
