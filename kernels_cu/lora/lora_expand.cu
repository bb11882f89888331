// The update of expand.cuh for few rows, whose operands go straight to registers. Latency bounds
// the speed.
//
// Constants: those of expand.cuh, B_STRIDE (between the rows of a matrix of b).

#include "common/ptx/sync.cuh"
#include "lora/expand.cuh"

static_assert(ROW_RUNS == 1);

// The prior kernels may yet change the ids, which only spoils the guess.
__device__ void prefetch_weights(const Params& p, const Group& group, const Columns& columns) {
  const Weight* weights = p.b.row(group.adapter, group.expert, columns.first);
  for (int i = lane_index(); i < min(columns.width, WARP_COLUMNS); i += WARP_SIZE) {
    prefetch_l2(weights + i * int64_t(B_STRIDE));
  }
}

__device__ void expand(const Params& p, const Group& group, const Columns& columns) {
  T* y = p.y.row(group.rows[0]) + columns.first + run_start();
  const int y_width = group.has(0) ? columns.width - run_start() : 0;
  Run<T> old[Y_RUNS];
#pragma unroll
  for (int i = 0; i < Y_RUNS; ++i) {
    old[i] = load_in_pieces<RUN, Y_PIECE>(y + i * RUN_STEP, y_width - i * RUN_STEP);
  }

  const Low* low = p.low.row(group.rows[0], columns.part);
  const Weight* weights = p.b.row(group.adapter, group.expert, columns.first + thread_column());
  Update update(p, group, columns.part);
  int r = 0;
  do {
    const int start = r + depth_start(), count = group.rank - start;
    Operands step;
#pragma unroll
    for (int tile = 0; tile < FEATURE_TILES; ++tile) {
      const bool exists = tile_column(tile) < columns.width - thread_column();
      const Weight* row = weights + tile_column(tile) * int64_t(B_STRIDE);
      step.weights[tile] = load_depth_run<PIECE>(row + start, exists ? count : 0);
    }
    step.rows[0] = update.operand(0, load_depth_run<RUN>(low + start, group.has(0) ? count : 0));
    update.add(step, start);
  } while (DEPTH_RUN == RUN && (r += DEPTH_STEP) < group.rank);

#pragma unroll
  for (int i = 0; i < Y_RUNS; ++i) {
    const Run<T> sums = update.applied_to(old[i], 0, i);
    store_in_pieces<Y_PIECE>(y + i * RUN_STEP, sums, y_width - i * RUN_STEP);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 3)
    lora_expand(const __grid_constant__ Params p) {
  const int stretch = blockIdx.y * (THREADS / WARP_SIZE) + own_warp();
  const Columns columns(p, stretch, WARP_COLUMNS);
  release_next_kernel();
  p.adapters.for_own_groups([&](const Group& group) { prefetch_weights(p, group, columns); });
  wait_for_prior_kernel();
  if (stretch >= p.stretches) return;

  p.adapters.for_own_groups([&](const Group& group) { expand(p, group, columns); });
}
