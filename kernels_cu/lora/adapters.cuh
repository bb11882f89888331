// Which adapter each row has, and the product that both kernels make for one adapter at a time.
//
// Rows are not sorted. A block takes a tile of 32, a lane for each, and goes through the matrices
// that occur in it. A prompt's tiles have one or two. With few tiles, blocks share them out in
// turn.
//
// Constants: T, Weight (element types), PIECE (elements that the weight's and the other operand's
// rows are aligned to), FEATURE_TILES (of 8, that a warp multiplies), HAS_EXPERTS.
#pragma once

#include "common/binade.cuh"
#include "common/reduce.cuh"
#include "common/run_product.cuh"
#include "common/segments.cuh"

constexpr int TILE_ROWS = WARP_SIZE, ROW_RUNS = TILE_ROWS / RUN_ROWS;

// What the shrink leaves for the expand. It may lie outside float16's range.
constexpr bool LOW_IS_SCALED = is_same<T, float16>;
using Low = TypeIf<LOW_IS_SCALED, float, T>;

// So may float32 weights, which count in a scale for each warp's load.
constexpr bool WEIGHTS_ARE_SCALED = is_same<T, float16> && is_same<Weight, float>;

constexpr float LEAST_MAGNITUDE = 0x1p-64f;  // that a scale is made for

// The greatest magnitude in a run, or one from before.
template <typename Element>
__device__ float largest_in(const Run<Element>& run, float largest = LEAST_MAGNITUDE) {
  const Run<float> values = to_floats(run);
#pragma unroll
  for (int i = 0; i < RUN; ++i) largest = fmaxf(largest, fabsf(values[i]));
  return largest;
}

// The power of two that brings the largest magnitude of so many lanes just below 2^15.
template <int LANES>
__device__ float scale_for(float largest) {
  return binade_of(reduce_lanes<LANES>(largest, Max{}) * 0x1p-14f);
}

template <typename Element>
__device__ Run<T> narrowed(const Run<Element>& run, float factor) {
  if constexpr (is_same<Element, T>) return reinterpret_cast<const Run<T>&>(run);
  Run<float> values = to_floats(run);
#pragma unroll
  for (int i = 0; is_same<T, float16> && i < RUN; ++i) values[i] *= factor;
  return from_floats<T>(values);
}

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
      const float scale =
          WEIGHTS_ARE_SCALED ? scale_for<WARP_SIZE>(largest_in(step.weights[tile])) : 1.0f;
      const Run<T> weights = narrowed(step.weights[tile], reciprocal_of_binade(scale));
#pragma unroll
      for (int run = 0; run < ROW_RUNS; run += 2) {
        Accumulator<RUN_ROWS>& sums = tiles[run / 2][tile];
        Accumulator<RUN_ROWS> scaled = {};
        multiply_runs(WEIGHTS_ARE_SCALED ? scaled : sums, step.rows[run], step.rows[run + 1],
                      weights);
#pragma unroll
        for (int e = 0; WEIGHTS_ARE_SCALED && e < sums.ENTRIES; ++e) sums[e] += scale * scaled[e];
      }
    }
  }

  // One of the two adjacent columns that a thread has of each tile.
  __device__ float at(int run, int tile, int column) {
    return tiles[run / 2][tile].in_row(run % 2, column);
  }
};
