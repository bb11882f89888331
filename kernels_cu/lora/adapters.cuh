// Which adapter each row has, and the product that both kernels make for one adapter at a time.
//
// Rows are not sorted. A block takes a tile of 32, a lane for each, and goes through the matrices
// that occur in it. A prompt's tiles have one or two. With few tiles, blocks share them out in
// turn.
//
// Constants: T, Weight (element types), PIECE (elements that the weight's and the other operand's
// rows are aligned to), FEATURE_TILES (of 8, that a warp multiplies), HAS_EXPERTS.
#pragma once

#include "common/run_product.cuh"
#include "common/segments.cuh"

constexpr int TILE_ROWS = WARP_SIZE, ROW_RUNS = TILE_ROWS / RUN_ROWS;

// What the shrink leaves for the expand. It may lie outside float16's range.
constexpr bool LOW_IS_SCALED = is_same<T, float16>;
using Low = TypeIf<LOW_IS_SCALED, float, T>;

// The rows of a tile that share a matrix.
struct Group {
  int adapter;
  int expert;
  int rank;
  int first_row;  // of the tile
  uint32_t members;

  // The row that a thread has in one of its ROW_RUNS, and whether that is in the group.
  __device__ int row(int run) const { return first_row + run * RUN_ROWS + run_row(); }
  __device__ bool has(int run) const { return members >> (run * RUN_ROWS + run_row()) & 1; }
};

// A field of Params.
struct Adapters {
  Integers ids;      // [token]
  Integers ranks;    // [adapter]
  Integers tokens;   // [row], only if it HAS_EXPERTS
  Integers offsets;  // [experts + 1], likewise
  int count;
  int experts;
  int max_rank;
  int num_rows;
  int num_tokens;

  // adapter * experts + expert, or -1 for none.
  __device__ int matrix_of(int row) const {
    if (row >= num_rows) return -1;
    const uint64_t token = HAS_EXPERTS ? tokens[row] : row;
    if (token >= num_tokens) return -1;
    const uint64_t adapter = ids[token];
    if (adapter >= count) return -1;
    if (!HAS_EXPERTS) return adapter;
    const bool has_expert = offsets[0] <= row && row < offsets[experts];
    return has_expert ? int(adapter) * experts + segment_of(offsets, experts, row) : -1;
  }

  // The grid's first axis gives the tile, and its last the turn. By whole warps.
  template <typename Function>
  __device__ void for_own_groups(Function visit) const {
    const int first_row = blockIdx.x * TILE_ROWS, own = matrix_of(first_row + lane_index());
    int until_own = blockIdx.z;
    for (uint32_t left = __ballot_sync(FULL_WARP, own >= 0); left != 0;) {
      const int matrix = __shfl_sync(FULL_WARP, own, __ffs(left) - 1);
      const uint32_t members = __ballot_sync(FULL_WARP, own == matrix);
      left &= ~members;
      if (until_own-- > 0) continue;
      until_own = gridDim.z - 1;
      const int adapter = HAS_EXPERTS ? matrix / experts : matrix;
      const int64_t rank = ranks[adapter];
      if (rank <= 0) continue;
      visit(Group{adapter, matrix - adapter * experts, rank < max_rank ? int(rank) : max_rank,
                  first_row, members});
    }
  }
};

// A thread's operands for one step along the depth.
struct Operands {
  Run<T> rows[ROW_RUNS];
  Run<Weight> weights[FEATURE_TILES];
};

struct Sums {
  Accumulator<RUN_ROWS> tiles[ROW_RUNS / 2][FEATURE_TILES] = {};

  __device__ void add(const Operands& step) {
#pragma unroll
    for (int tile = 0; tile < FEATURE_TILES; ++tile) {
      Run<T> weights;
      if constexpr (is_same<Weight, T>) {
        weights = reinterpret_cast<const Run<T>&>(step.weights[tile]);
      } else {
        weights = from_floats<T>(to_floats(step.weights[tile]));
      }
#pragma unroll
      for (int run = 0; run < ROW_RUNS; run += 2) {
        multiply_runs(tiles[run / 2][tile], step.rows[run], step.rows[run + 1], weights);
      }
    }
  }

  // One of the two adjacent columns that a thread has of each tile.
  __device__ float at(int run, int tile, int column) {
    return tiles[run / 2][tile].in_row(run % 2, column);
  }
};
