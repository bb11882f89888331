// How the portable GEMM deals a block's tile out to its warps (ops/linear/portable.py).
//
// Features run along the 16 rows of an mma and tokens along its 8 columns, so that few tokens
// waste little. Warps that differ along the depth each take a slice of every step.
//
// Constants: FEATURE_WARPS, TOKEN_WARPS, DEPTH_WARPS; WARP_FEATURES, WARP_TOKENS, WARP_DEPTH;
// WarpSum (int where int8 codes are multiplied as they are, else float); X_ROWS (that a stage has
// room for: BLOCK_TOKENS, or 1 where there is one token).
#pragma once

#include "common/accumulator.cuh"
#include "linear/problem.cuh"

constexpr int BLOCK_FEATURES = FEATURE_WARPS * WARP_FEATURES;
constexpr int BLOCK_OUTPUTS = BLOCK_FEATURES / OUTPUT_FEATURES;
constexpr int BLOCK_TOKENS = TOKEN_WARPS * WARP_TOKENS;
constexpr int STEP_DEPTH = DEPTH_WARPS * WARP_DEPTH;
static_assert(THREADS == FEATURE_WARPS * TOKEN_WARPS * DEPTH_WARPS * WARP_SIZE);
static_assert(X_ROWS == BLOCK_TOKENS || (X_ROWS == 1 && BLOCK_TOKENS == 8));

// For __launch_bounds__: two blocks share an SM, unless their sums would leave too few registers.
constexpr int MIN_BLOCKS = THREADS * WARP_TOKENS > 128 * 64 ? 1 : 2;

constexpr int MMA_FEATURES = 16;
constexpr int MMA_TOKENS = 8;
constexpr int FEATURE_MMAS = WARP_FEATURES / MMA_FEATURES;
constexpr int TOKEN_MMAS = WARP_TOKENS / MMA_TOKENS;

// Where this thread's warp begins within the block's tile, and the thread's place in an mma.
struct Place {
  uint32_t lane = threadIdx.x % WARP_SIZE;
  uint32_t warp = threadIdx.x / WARP_SIZE;
  uint32_t group = lane / 4;
  uint32_t member = lane % 4;
  uint32_t feature = warp % FEATURE_WARPS * WARP_FEATURES;
  uint32_t token = warp / FEATURE_WARPS % TOKEN_WARPS * WARP_TOKENS;
  uint32_t slice = warp / (FEATURE_WARPS * TOKEN_WARPS) % DEPTH_WARPS;

  // What entry [f][e] of the thread's WarpSums belongs to.
  __device__ uint32_t feature_of(int f, int e) const {
    return feature + f * MMA_FEATURES + group + e / 2 % 2 * 8;
  }
  __device__ uint32_t token_of(int e) const {
    return token + e / 4 * MMA_TOKENS + 2 * member + e % 2;
  }
};

using WarpSums = Accumulator<WARP_TOKENS, WarpSum>[FEATURE_MMAS];

// A block's work. A kernel for other rows, such as gathered ones, brings a type like this one.
struct Tile {
  int batch;
  int first_token;
  int tokens;
  int first_output;
  int first_step;
  int end_step;
  int matrix;  // if the product HAS_LAYER, or is grouped

  __device__ int weight_batch() const { return HAS_LAYER ? matrix : batch; }
  __device__ int x_row(int token) const { return first_token + token; }
  __device__ int out_row(int token) const { return first_token + token; }
  __device__ static int feature(int output) { return output; }
};

// The row of the weight behind a row of the tile. A gated tile holds gates, then ups. Past the
// last output, that one's rows repeat.
template <typename AnyTile>
__device__ int weight_row(const Problem& problem, const AnyTile& tile, uint32_t tile_row) {
  const int part = GATED && tile_row >= BLOCK_OUTPUTS;
  const int output = tile.first_output + tile_row - part * BLOCK_OUTPUTS;
  return part * problem.outputs + tile.feature(min(output, problem.outputs - 1));
}
