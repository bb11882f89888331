// The Hopper GEMM's geometry: what a cluster, a block, a warp and a thread each cover.
//
// A block multiplies a tile of tokens by a tile of features, one step of the depth at a time. One
// of the two is wgmma's A, of which each consumer warpgroup has 64 rows; the other is B, which they
// share. Weights are A where they are decoded in registers, or where that fits the number of tokens
// better. If gated, a tile's features are eight gates and their eight ups in turns.
//
// A cluster is either PEERS blocks with adjacent tiles, which share their weights or if SHARES_X
// their tokens by TMA multicast, or SPLITS blocks with one tile and a part of the depth (split-K).
//
// A group seldom fills its last tile. So the tokens may come in TOKEN_PARTS, of which only those
// with any rows are loaded, multiplied and stored.
//
// Constants: CONSUMERS, B_ROWS, WEIGHTS_ARE_A, PEERS, SHARES_X, SPLITS, TOKEN_PARTS, STEP_LINES,
// Sum (type), GROUPED, GATHERS (see linear/groups.cuh).
#pragma once

#include "common/ptx/cluster.cuh"
#include "common/warpgroup_mma.cuh"
#include "linear/groups.cuh"
#include "linear/problem.cuh"

constexpr int CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int HELPER_WARPS = 3;
constexpr int HELPERS = HELPER_WARPS * WARP_SIZE;
constexpr int A_ROWS = CONSUMERS * WGMMA_M;
constexpr int TILE_TOKENS = WEIGHTS_ARE_A ? B_ROWS : A_ROWS;
constexpr int TILE_FEATURES = WEIGHTS_ARE_A ? A_ROWS : B_ROWS;
constexpr int TILE_OUTPUTS = TILE_FEATURES / OUTPUT_FEATURES;
constexpr int PART_TOKENS = TILE_TOKENS / TOKEN_PARTS;
static_assert(TOKEN_PARTS == 1 || (GROUPED && WEIGHTS_ARE_A));
static_assert(THREADS == (CONSUMERS + 1) * WARPGROUP_SIZE);

// The bytes of each row that a step takes.
constexpr int X_STEP_BYTES = STEP_LINES * LINE_BYTES;
constexpr int LINE_DEPTH = LINE_BYTES * 8 / XFormat::BITS;
constexpr int STEP_DEPTH = X_STEP_BYTES * 8 / XFormat::BITS;
constexpr int WEIGHT_STEP_BYTES = STEP_DEPTH * WeightFormat::BITS / 8;
constexpr int LINE_PRODUCTS = LINE_BYTES / WGMMA_K_BYTES;
constexpr int STEP_PRODUCTS = STEP_LINES * LINE_PRODUCTS;

constexpr int CLUSTER = PEERS * SPLITS;
constexpr int TOKEN_PEERS = SHARES_X ? 1 : PEERS, FEATURE_PEERS = PEERS / TOKEN_PEERS;
static_assert(PEERS == 1 || SPLITS == 1);

__device__ inline int peer_index() { return PEERS > 1 ? cluster_rank() : 0; }
__device__ inline int token_peer() { return SHARES_X ? 0 : peer_index(); }
__device__ inline int feature_peer() { return SHARES_X ? peer_index() : 0; }
__device__ inline int split_index() { return SPLITS > 1 ? cluster_rank() : 0; }

// A block's work: `steps` steps, from `first_step` on, towards one tile of the result.
struct Tile {
  int batch;
  int weight_batch;
  int first_token;
  int first_output;
  int first_step;
  int steps;
  int group_tokens;  // if GROUPED, how many of the tile's rows are its group's; perhaps none
  const Groups& groups;
  int repeated_tokens;  // how many of its first rows another tile has too, unless GROUPED

  // How many rows exist from the tile's first on. It may be more than the tile has.
  __device__ int tokens(const Problem& problem) const {
    return GROUPED ? group_tokens : problem.tokens - first_token;
  }

  __device__ int parts() const {
    return TOKEN_PARTS > 1 ? max(ceil_div(group_tokens, PART_TOKENS), 1) : 1;
  }

  // The rows of x and of the weight behind the tile's own. Past the end they give the last.
  __device__ int token(const Problem& problem, int row) const {
    const int token = first_token + min(row, tokens(problem) - 1);
    return GATHERS ? groups.source(token) : token;
  }
  __device__ int feature(const Problem& problem, int row) const {
    const int output = first_output + row / (8 * OUTPUT_FEATURES) * 8 + row % 8;
    return min(output, problem.outputs - 1) + row / 8 % OUTPUT_FEATURES * problem.outputs;
  }
};

// A warp sums a strip: 16 rows of A by all of B. That is so many groups of eight tokens and of
// eight features. Where two groups cross, each thread has two sums, j = 0 and 1, which are
// neighbours along B.
constexpr int TOKEN_GROUPS = WEIGHTS_ARE_A ? B_ROWS / 8 : 2;
constexpr int FEATURE_GROUPS = WEIGHTS_ARE_A ? 2 : B_ROWS / 8;
constexpr int OUTPUT_GROUPS = FEATURE_GROUPS / OUTPUT_FEATURES;

using Sums = Accumulator<B_ROWS, Sum>;

__device__ constexpr int sum_index(int token_group, int feature_group, int j) {
  return j + (WEIGHTS_ARE_A ? 4 * token_group + 2 * feature_group
                            : 4 * feature_group + 2 * token_group);
}

// Where in its tile a strip lies, and this thread's sums within it.
struct Strip {
  int first_token;
  int first_feature;

  __device__ explicit Strip(int warp)
      : first_token(WEIGHTS_ARE_A ? 0 : 16 * warp), first_feature(WEIGHTS_ARE_A ? 16 * warp : 0) {}

  __device__ int token(int group, int j) const {
    return first_token + place(!WEIGHTS_ARE_A, group, j);
  }
  __device__ int feature(int group, int j) const {
    return first_feature + place(WEIGHTS_ARE_A, group, j);
  }
  __device__ int first_output() const { return first_feature / OUTPUT_FEATURES; }
  __device__ int output(int group, int j) const {
    return first_output() + place(WEIGHTS_ARE_A, group, j);
  }

 private:
  __device__ static int place(bool along_a, int group, int j) {
    return 8 * group + (along_a ? lane_index() / 4 : 2 * (lane_index() % 4) + j);
  }
};
