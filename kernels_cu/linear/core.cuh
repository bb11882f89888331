// The portable core: one block's tile of a product, on mma.sync behind a ring of cp.async stages.
//
// It serves every number of tokens. With few, the tile is a few weight rows by a long stretch of
// the depth, which the warps share, and memory bounds the speed. With many, the tile is square
// and the tensor cores do. Either way the sums leave through shared memory, where the warps'
// slices are added in a fixed order and a token's outputs come to lie side by side.
//
// Constants: those of linear/tiling.cuh, STAGES, X_ALIGNMENT, WEIGHT_ALIGNMENT, OUT_VECTOR.
#pragma once

#include "linear/epilogue.cuh"
#include "linear/warp_product.cuh"

constexpr int SUM_PADDING = 4;  // sends the four token pairs of an mma to different banks

struct Stage {
  WeightTile weights;
  XTile xs;
};

struct Shared {
  union {
    Stage stages[STAGES];
    float sums[DEPTH_WARPS][BLOCK_TOKENS][BLOCK_FEATURES + SUM_PADDING];
  };
};

// Reads no memory, and so may come before wait_for_prior_kernel.
template <typename AnyTile>
__device__ auto weight_copier(const Problem& problem, const AnyTile& tile) {
  const auto locate = [&](int tile_row) {
    const int row = weight_row(problem, tile.first_output, tile_row);
    return row < 0 ? nullptr : problem.weight.values.row(tile.weight_batch(), row);
  };
  return TileCopier<BLOCK_FEATURES, STEP_BYTES, WEIGHT_ALIGNMENT>(locate,
                                                                  problem.depth * sizeof(T));
}

template <typename AnyTile>
__device__ auto x_copier(const Problem& problem, const AnyTile& tile) {
  const auto locate = [&](int token) {
    return token < tile.tokens ? problem.x.values.row(tile.batch, tile.x_row(token)) : nullptr;
  };
  return TileCopier<BLOCK_TOKENS, STEP_BYTES, X_ALIGNMENT>(locate, problem.depth * sizeof(T));
}

__device__ inline void share_sums(const WarpSums& sums) {
  const Place place;
  auto& slice = shared_memory<Shared>().sums[place.slice];
  __syncthreads();  // the sums take the stages' place
#pragma unroll
  for (int f = 0; f < FEATURE_MMAS; ++f) {
#pragma unroll
    for (int t = 0; t < TOKEN_MMAS; ++t) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = place.token + t * MMA_TOKENS + 2 * place.member + i % 2;
        slice[token][place.feature + f * MMA_FEATURES + place.group + i / 2 * 8] = sums[f][t][i];
      }
    }
  }
  __syncthreads();
}

// Leaves the tile's sums in shared memory.
template <typename AnyTile, typename WeightCopier>
__device__ void multiply_tile(const Problem& problem, const AnyTile& tile,
                              const WeightCopier& weights) {
  Stage* stages = shared_memory<Shared>().stages;
  const auto xs = x_copier(problem, tile);
  const auto fill = [&](int stage, int step) {
    if (step < tile.end_step) {
      weights.copy(stages[stage].weights, step);
      xs.copy(stages[stage].xs, step);
    }
    cp_async_commit();
    if (ROLLING && step + ROLLING < tile.end_step) weights.prefetch(step + ROLLING);
  };
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) fill(stage, tile.first_step + stage);

  WarpSums sums = {};
  int stage = 0, free_stage = STAGES - 1;
#pragma unroll 1
  for (int step = tile.first_step; step < tile.end_step; ++step) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();  // this step's tiles are there, and no warp still reads the last step's
    fill(free_stage, step + STAGES - 1);
    multiply_step(sums, stages[stage].weights, stages[stage].xs);
    free_stage = stage;
    stage = stage == STAGES - 1 ? 0 : stage + 1;
  }
  share_sums(sums);
}

// Calls `use(token of the tile, output, OutputSums)` for all that multiply_tile has left.
template <typename AnyTile, typename Use>
__device__ void for_each_output(const Problem& problem, const AnyTile& tile, Use use) {
  constexpr int ROW_VECTORS = BLOCK_OUTPUTS / OUT_VECTOR;
  for (uint32_t index = threadIdx.x; index < tile.tokens * ROW_VECTORS; index += THREADS) {
    const int token = index / ROW_VECTORS, column = index % ROW_VECTORS * OUT_VECTOR;
    if (tile.first_output + column >= problem.outputs) continue;
    OutputSums<OUT_VECTOR> sums = {};
#pragma unroll
    for (const auto& slice : shared_memory<Shared>().sums) {
      sums.add(&slice[token][column], BLOCK_OUTPUTS);
    }
    use(token, tile.first_output + column, sums);
  }
}

template <typename AnyTile>
__device__ void store_results(const Problem& problem, const AnyTile& tile) {
  for_each_output(problem, tile, [&](int token, int output, const auto& sums) {
    const float factor = token_factor(problem, tile.batch, tile.x_row(token));
    store(problem.out.row(tile.batch, tile.out_row(token)) + output,
          sums.results(problem, factor, tile.weight_batch(), output));
  });
}
