// The product of shrink.cuh for many rows, whose operands go through a ring of stages. Reading x,
// and a from L2, bounds the speed.
//
// Constants: those of shrink.cuh, STAGES.

#include "common/ptx/sync.cuh"
#include "common/run_stage.cuh"
#include "lora/shrink.cuh"

static_assert(GROUP_ROWS == TILE_ROWS && STAGES >= 2);

struct Stage {
  RunStage<T, TILE_ROWS, BLOCK_STEP> x;
  RunStage<Weight, FEATURES, BLOCK_STEP> a;

  __device__ Operands operands() const {
    const int start = threadIdx.x / WARP_SIZE * RUN_STEP + run_start();
    Operands step;
#pragma unroll
    for (int i = 0; i < ROW_RUNS; ++i) step.rows[i] = x.run(i * RUN_ROWS + run_row(), start);
#pragma unroll
    for (int i = 0; i < FEATURE_TILES; ++i)
      step.weights[i] = a.run(i * RUN_ROWS + run_row(), start);
    return step;
  }
};

struct Shared {
  union {
    Stage stages[STAGES];
    WarpSums sums;
  };
};

__device__ Sums multiply(const Params& p, const Group& group, Entries entries, Stage* stages) {
  const T* x = p.x.row(blockIdx.x * TILE_ROWS);
  const Weight* a = entries.weights(p, group);
  const auto is_member = [&](int row) { return group.members >> row & 1; };
  const auto fetch = [&](uint32_t step) {
    const int k = step * BLOCK_STEP;
    if (k < p.depth) {
      Stage& stage = stages[step % STAGES];
      stage.x.fill<PIECE>(x + k, p.x.strides[0], p.depth - k, is_member);
      stage.a.fill<PIECE>(a + k, p.a.strides[2], p.depth - k, group.rank - entries.first);
    }
    cp_async_commit();
  };
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) fetch(step);
  Sums sums;
  for (uint32_t step = 0; step * BLOCK_STEP < p.depth; ++step) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    fetch(step + STAGES - 1);
    sums.add(stages[step % STAGES].operands());
  }
  __syncthreads();  // the sums take the stages' place
  return sums;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    lora_shrink_tiles(const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  const Entries entries(p);
  release_next_kernel();
  wait_for_prior_kernel();

  p.adapters.for_own_groups([&](const Group& group) {
    if (entries.first >= group.rank) return;
    Sums sums = multiply(p, group, entries, shared.stages);
    write_low(p, group, entries, sums, shared.sums);
  });
}
