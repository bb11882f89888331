// low[row, part] = a[the row's adapter, part] x[row], up to that adapter's rank.
//
// A block makes FEATURE_TILES times 8 entries of one part, and its warps share out the depth.
// Latency bounds the speed with few rows, and with many, reading x.
//
// Constants: those of adapters.cuh.

#include "common/ptx/sync.cuh"
#include "lora/adapters.cuh"

constexpr int WARPS = THREADS / WARP_SIZE, FEATURES = FEATURE_TILES * RUN_ROWS;
constexpr int STEPS_IN_FLIGHT = FEATURE_TILES == 1 && sizeof(Weight) == 2 ? 4 : 1;

struct Params {
  Adapters adapters;
  Rows<const T> x;       // [row, depth]
  Rows<const Weight> a;  // [adapter, expert, part * max_rank + r, depth]
  Rows<Low> low;         // [row, part, r], filled up with zeros to a whole run
  int depth;
  int part_blocks;
};

struct Shared {
  float sums[WARPS][TILE_ROWS][FEATURES + 2];  // padded against bank conflicts
};

__device__ Sums multiply(const Params& p, const Group& group, int part, int first) {
  const auto operands_at = [&](int start) {
    Operands step;
#pragma unroll
    for (int tile = 0; tile < FEATURE_TILES; ++tile) {
      const int r = first + tile * RUN_ROWS + run_row();
      const Weight* row = p.a.row(group.adapter, group.expert, part * p.adapters.max_rank + r);
      step.weights[tile] = load_run<PIECE>(r < group.rank ? row : nullptr, start, p.depth);
    }
#pragma unroll
    for (int run = 0; run < ROW_RUNS; ++run) {
      const T* row = group.has(run) ? p.x.row(group.row(run)) : nullptr;
      step.rows[run] = load_run<PIECE>(row, start, p.depth);
    }
    return step;
  };
  constexpr int STRIDE = WARPS * RUN_STEP;
  Sums sums;
  for (int k = threadIdx.x / WARP_SIZE * RUN_STEP; k < p.depth; k += STEPS_IN_FLIGHT * STRIDE) {
    Operands steps[STEPS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < STEPS_IN_FLIGHT; ++i) steps[i] = operands_at(k + i * STRIDE + run_start());
#pragma unroll
    for (int i = 0; i < STEPS_IN_FLIGHT; ++i) sums.add(steps[i]);
  }
  return sums;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    lora_shrink(const __grid_constant__ Params p) {
  auto& shared = shared_memory<Shared>().sums;
  const int part = blockIdx.y / p.part_blocks, first = blockIdx.y % p.part_blocks * FEATURES;
  release_next_kernel();
  wait_for_prior_kernel();

  p.adapters.for_own_groups([&](const Group& group) {
    if (first >= group.rank) return;
    Sums sums = multiply(p, group, part, first);
#pragma unroll
    for (int run = 0; run < ROW_RUNS; ++run) {
      float* row = shared[threadIdx.x / WARP_SIZE][run * RUN_ROWS + run_row()];
#pragma unroll
      for (int i = 0; i < 2 * FEATURE_TILES; ++i) {
        row[i / 2 * RUN_ROWS + Accumulator<RUN_ROWS>::column(i % 2)] = sums.at(run, i / 2, i % 2);
      }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < TILE_ROWS * FEATURES; i += THREADS) {
      const int row = i / FEATURES, r = i % FEATURES;
      if (!(group.members >> row & 1) || (first + r) / RUN * RUN >= group.rank) continue;
      float sum = 0.0f;
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) sum += shared[warp][row][r];
      store_word(p.low.row(group.first_row + row, part) + first + r, from_float<Low>(sum));
    }
    __syncthreads();
  });
}
