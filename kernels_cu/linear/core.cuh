// The portable GEMM: one block's tile of a product, on mma.sync behind a ring of cp.async stages.
//
// It serves every number of tokens. With few, the tile is a few weight rows by a long stretch of
// the depth, which the warps share, and memory bounds the speed. With many, the tile is square
// and the tensor cores do. Either way the sums leave through shared memory, where the warps'
// slices are added in a fixed order and a token's outputs come to lie side by side.
//
// Constants: those of linear/tiling.cuh and linear/norm_ahead.cuh, STAGES, MAX_SPAN, X_ALIGNMENT,
// WEIGHT_ALIGNMENT, WEIGHT_SCALE_VECTOR, OUT_VECTOR, RELEASE_STEPS, USES_TMA (a kernel's own `feed`
// brings the codes).
#pragma once

#include "common/ptx/sync.cuh"
#include "linear/epilogue.cuh"
#include "linear/norm.cuh"
#include "linear/norm_ahead.cuh"
#include "linear/norm_factor.cuh"
#include "linear/warp_product.cuh"

constexpr int SUM_PADDING = 4;  // sends the four token pairs of an mma to different banks
constexpr int SQUARES_COLUMN = BLOCK_FEATURES;  // of the padding, for a norm's sums

struct Shared {
  union {
    struct {
      StepTiles tiles[STAGES];
      StepGroups groups[2];
      uint64_t barriers[USES_TMA ? 2 * STAGES : 1];  // the feed's
    } ring;
    float sums[DEPTH_WARPS][BLOCK_TOKENS][BLOCK_FEATURES + SUM_PADDING];
  };
};

// One thread's part in bringing an operand to shared memory. `locate` gives the operand's row for
// each of the tile's first `rows`: at least one, and all with IS_FULL. Making a loader reads no
// memory.
template <typename Format, int ROWS, int ALIGNMENT, bool IS_FULL, int SCALE_VECTOR,
          int HELD_ROWS = ROWS>
struct Loader {
  TileCopier<HELD_ROWS, STEP_BYTES<Format>, ALIGNMENT, IS_FULL> codes;
  GroupLoader<Format, ROWS, SCALE_VECTOR> groups;

  template <typename Locate>
  __device__ Loader(const Operand<Format>& operand, int batch, int rows, int depth, Locate locate)
      : codes([&](int row) { return operand.values.row(batch, locate(row)); }, rows,
              int64_t(depth) * Format::BITS / 8),
        groups(operand, batch, depth, [&](int row) { return locate(min(row, rows - 1)); }) {}

  // Asks L2 for one step. Asking for more, or throughout the loop, was slower on an H100.
  __device__ void prefetch(int step) const {
    groups.prefetch(step);
    codes.prefetch(step);
  }
};

using WeightLoader =
    Loader<WeightFormat, BLOCK_FEATURES, WEIGHT_ALIGNMENT, true, WEIGHT_SCALE_VECTOR>;
using XLoader = Loader<XFormat, BLOCK_TOKENS, X_ALIGNMENT, false, 1, X_ROWS>;

template <typename AnyTile>
__device__ WeightLoader weight_loader(const Problem& problem, const AnyTile& tile) {
  return {problem.weight, tile.weight_batch(), BLOCK_FEATURES, problem.depth,
          [&](int tile_row) { return weight_row(problem, tile, tile_row); }};
}

// Safe before wait_for_prior_kernel. The first `early_tiles` may start while that kernel runs.
__device__ inline void prefetch_weights(const Problem& problem, const Tile& tile,
                                        const WeightLoader& weights, int early_tiles) {
  if (!HAS_LAYER && blockIdx.x < early_tiles && problem.depth > 0) {
    weights.prefetch(tile.first_step);
  }
  prefetch_escapes(problem);
  if ((NORMALIZES || NORMALIZES_AHEAD) && blockIdx.x == 0 && threadIdx.x == 0) {
    prefetch_l2(problem.norm_weight, problem.depth * sizeof(T));
  }
}

template <typename AnyTile>
__device__ XLoader x_loader(const Problem& problem, const AnyTile& tile) {
  return {problem.x, tile.batch, tile.tokens, problem.depth,
          [&](int token) { return tile.x_row(token); }};
}

template <typename AnyTile>
__device__ const auto* x_row(const Problem& problem, const AnyTile& tile, int token) {
  return problem.x.values.row(tile.batch, tile.x_row(token));
}

__device__ inline void share_sums(const WarpSums& sums, const Squares& squares) {
  const Place place;
  auto& slice = shared_memory<Shared>().sums[place.slice];
  __syncthreads();  // the sums take the stages' place
#pragma unroll
  for (int f = 0; f < FEATURE_MMAS; ++f) {
#pragma unroll
    for (int e = 0; e < WARP_TOKENS / 2; ++e) {
      slice[place.token_of(e)][place.feature_of(f, e)] =
          sums[f][e] * (SHORTFALL<XFormat> * QUICK_SHORTFALL<WeightFormat>);
    }
  }
  if constexpr (NORMALIZES) {
    squares.for_each([&](int token, float sum) { slice[token][SQUARES_COLUMN] = sum; });
  }
  __syncthreads();
}

// Leaves the tile's sums in shared memory. Codes are on their way STAGES - 1 steps ahead; scales
// and zero points pass through registers, two steps ahead. The next kernel may start once
// RELEASE_STEPS are left: much sooner, and its blocks would crowd onto the SMs that have room.
template <bool READS_WEIGHTS_ONCE = false, typename AnyTile, typename Feed = void>
__device__ void multiply_tile(const Problem& problem, const AnyTile& tile, WeightLoader& weights,
                              Feed* feed = nullptr) {
  auto& ring = shared_memory<Shared>().ring;
  XLoader xs = x_loader(problem, tile);
  const NormCopier norm([&](int) { return problem.norm_weight; }, 1, problem.depth * sizeof(T));
  const auto copy_codes = [&](int stage, int step) {
    if constexpr (USES_TMA) {
      if (step < tile.end_step) feed->load(ring.tiles[stage], step);
    } else if (step < tile.end_step) {
      weights.codes.template copy<READS_WEIGHTS_ONCE>(ring.tiles[stage].weights, step);
      if constexpr (!NORMALIZES_AHEAD) xs.codes.copy(ring.tiles[stage].xs, step);
      if constexpr (NORMALIZES) norm.copy(norm_tile(stage), step);
    }
    if (!USES_TMA) cp_async_commit();
  };
  const auto fetch_groups = [&](int step) {
    if (step >= tile.end_step) return;
    weights.groups.fetch(step);
    xs.groups.fetch(step);
  };
  const auto publish_groups = [&](int step) {
    weights.groups.publish(ring.groups[step & 1].weights);
    xs.groups.publish(ring.groups[step & 1].xs);
  };

  Decoders decoders = {problem.escapes};
  if constexpr (WeightFormat::IS_LOSSLESS) decoders.read_headers(problem, tile);
  fetch_groups(tile.first_step);
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) copy_codes(stage, tile.first_step + stage);
  if constexpr (WEIGHT_IS_WINT2) read_lines(problem, tile);
  if constexpr (NORMALIZES_AHEAD) normalize_x(problem, x_row(problem, tile, 0));
  publish_groups(tile.first_step);
  fetch_groups(tile.first_step + 1);

  WarpSums sums = {};
  Squares squares = {};
  int stage = 0, free_stage = STAGES - 1;
  const auto weigh = [&](auto& x, int k) {
    if constexpr (NORMALIZES) weigh_run(x, squares, {norm_tile(stage), ring.groups[0].xs}, k);
  };
#pragma unroll 1
  for (int step = tile.first_step; step < tile.end_step; ++step) {
    if constexpr (USES_TMA) {
      feed->wait();
    } else {
      cp_async_wait<STAGES - 2>();
      __syncthreads();  // this step's operands are there, and no warp still reads the last step's
    }
    if (RELEASE_STEPS > 0 && step == tile.end_step - RELEASE_STEPS) release_next_kernel();
    copy_codes(free_stage, step + STAGES - 1);
    decoders.step_k = step * STEP_DEPTH;
    const XTile& x = NORMALIZES_AHEAD ? normalized_x(step) : ring.tiles[stage].xs;
    multiply_step(sums, ring.tiles[stage].weights, x, ring.groups[step & 1], decoders,
                  problem.depth - step * STEP_DEPTH, weigh);
    if constexpr (USES_TMA) feed->release();
    publish_groups(step + 1);
    fetch_groups(step + 2);  // ahead of the barrier, or the compiler would put the loads off
    free_stage = stage;
    stage = stage == STAGES - 1 ? 0 : stage + 1;
  }
  share_sums(sums, squares);
  release_next_kernel();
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

// What all of a token's sums have yet to be multiplied by.
template <typename AnyTile>
__device__ float token_factor(const Problem& problem, const AnyTile& tile, int token) {
  if (!NORMALIZES) return token_factor(problem, tile.batch, tile.x_row(token));
  float squares = 0.0f;
#pragma unroll
  for (const auto& slice : shared_memory<Shared>().sums) squares += slice[token][SQUARES_COLUMN];
  return norm_factor(problem, x_row(problem, tile, token), squares);
}

template <typename AnyTile>
__device__ void store_results(const Problem& problem, const AnyTile& tile) {
  for_each_output(problem, tile, [&](int token, int output, const auto& sums) {
    const float factor = token_factor(problem, tile, token);
    put_results(problem, problem.out.row(tile.batch, tile.out_row(token)) + output,
                sums.results(problem, factor, tile.weight_batch(), output));
  });
}
