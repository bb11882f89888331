// Which adapter each row has, and the product that all kernels make for one adapter at a time.
//
// Rows are not sorted. A block takes a tile of 32, a lane for each, and goes through the groups of
// rows that share a matrix. A prompt's tiles have one or two. With few tiles, blocks share the
// groups out in turn.
//
// Constants: T, Weight (element types), PIECE (elements that the weight's and the other operand's
// rows are aligned to), ROW_RUNS (of 8, that a group has room for), FEATURE_TILES (of 8, that a
// warp multiplies), DEPTH_RUN (8, or 4 if the depth is at most 16), HAS_EXPERTS.
#pragma once

#include "common/binade.cuh"
#include "common/reduce.cuh"
#include "common/run_product.cuh"
#include "common/segments.cuh"

constexpr int TILE_ROWS = WARP_SIZE, GROUP_ROWS = ROW_RUNS * RUN_ROWS;
static_assert(GROUP_ROWS == TILE_ROWS || GROUP_ROWS == RUN_ROWS);

// What the shrink leaves for the expand. It may lie outside float16's range.
constexpr bool LOW_IS_SCALED = is_same<T, float16>;
using Low = TypeIf<LOW_IS_SCALED, float, T>;

// So may float32 weights, which count in a scale for each warp's load.
constexpr bool WEIGHTS_ARE_SCALED = is_same<T, float16> && is_same<Weight, float>;

constexpr float LEAST_MAGNITUDE = 0x1p-64f;  // that a scale is made for

// What a thread has of a row for one step along the depth.
template <typename Element>
using DepthRun = Vector<Element, DEPTH_RUN>;
constexpr int DEPTH_STEP = ROW_LANES * DEPTH_RUN;

__device__ inline int depth_start() { return lane_index() % ROW_LANES * DEPTH_RUN; }

// Zeros if `count` is not positive, as for `load_in_pieces`. That would repack a short run.
template <int ALIGNED, typename Element>
__device__ DepthRun<Element> load_depth_run(const Element* address, int count) {
  if (ALIGNED < DEPTH_RUN) return load_in_pieces<DEPTH_RUN, ALIGNED>(address, count);
  return count > 0 ? load<DEPTH_RUN>(address) : DepthRun<Element>{};
}

// The shuffle tells the compiler that a warp agrees on it.
__device__ inline int own_warp() { return __shfl_sync(FULL_WARP, threadIdx.x / WARP_SIZE, 0); }

// The greatest magnitude in a run, or one from before.
template <typename Element>
__device__ float largest_in(const DepthRun<Element>& run, float largest = LEAST_MAGNITUDE) {
  const DepthRun<float> values = to_floats(run);
#pragma unroll
  for (int i = 0; i < DEPTH_RUN; ++i) largest = fmaxf(largest, fabsf(values[i]));
  return largest;
}

// The power of two that brings the largest magnitude of so many lanes just below 2^15.
template <int LANES>
__device__ float scale_for(float largest) {
  return binade_of(reduce_lanes<LANES>(largest, Max{}) * 0x1p-14f);
}

template <typename Element>
__device__ DepthRun<T> narrowed(const DepthRun<Element>& run, float factor) {
  if constexpr (is_same<Element, T>) return reinterpret_cast<const DepthRun<T>&>(run);
  DepthRun<float> values = to_floats(run);
#pragma unroll
  for (int i = 0; is_same<T, float16> && i < DEPTH_RUN; ++i) values[i] *= factor;
  return from_floats<T>(values);
}

// Rows of a tile that share a matrix.
struct Group {
  int adapter;
  int expert;
  int rank;
  uint32_t members;    // a bit for each row of the tile
  int rows[ROW_RUNS];  // the thread's, or -1

  __device__ bool has(int run) const { return rows[run] >= 0; }

  // A group of one run takes only the first that fit.
  __device__ void take_rows(int first_row, uint32_t candidates) {
    members = candidates;
    if constexpr (GROUP_ROWS == TILE_ROWS) {
#pragma unroll
      for (int run = 0; run < ROW_RUNS; ++run) {
        const int row = run * RUN_ROWS + run_row();
        rows[run] = members >> row & 1 ? first_row + row : -1;
      }
    } else {
#pragma unroll
      for (int i = 0; i < RUN_ROWS - 1; ++i) candidates &= candidates - (i < run_row());
      rows[0] = candidates ? first_row + __ffs(candidates) - 1 : -1;
    }
  }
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

  // As yet without rows.
  __device__ Group group_of(int matrix) const {
    const int adapter = HAS_EXPERTS ? matrix / experts : matrix;
    const int64_t rank = ranks[adapter];
    return {adapter, HAS_EXPERTS ? matrix - adapter * experts : 0,
            rank < 0          ? 0
            : rank < max_rank ? int(rank)
                              : max_rank};
  }

  // The grid's first axis gives the tile, and its last, a power of two, the turn. By whole warps.
  template <typename Function>
  __device__ void for_own_groups(Function visit) const {
    const int first_row = blockIdx.x * TILE_ROWS, own = matrix_of(first_row + lane_index());
    const uint32_t earlier = (1u << lane_index()) - 1, alike = __match_any_sync(FULL_WARP, own);
    const bool leads = own >= 0 && __popc(alike & earlier) % GROUP_ROWS == 0;
    const uint32_t number = __popc(__ballot_sync(FULL_WARP, leads) & earlier);
    uint32_t leaders = __ballot_sync(FULL_WARP, leads && (number & (gridDim.z - 1)) == blockIdx.z);
    for (; leaders != 0; leaders &= leaders - 1) {
      const int leader = __ffs(leaders) - 1, matrix = __shfl_sync(FULL_WARP, own, leader);
      Group group = group_of(matrix);
      if (group.rank == 0) continue;
      group.take_rows(first_row, __shfl_sync(FULL_WARP, alike & ~earlier, leader));
      visit(group);
    }
  }
};

// A thread's operands for one step along the depth.
struct Operands {
  DepthRun<T> rows[ROW_RUNS];
  DepthRun<Weight> weights[FEATURE_TILES];
};

struct Sums {
  Accumulator<RUN_ROWS> tiles[ceil_div(ROW_RUNS, 2)][FEATURE_TILES] = {};

  __device__ void add(const Operands& step) {
    float scales[FEATURE_TILES];
    DepthRun<T> weights[FEATURE_TILES];
#pragma unroll
    for (int tile = 0; tile < FEATURE_TILES; ++tile) {
      const DepthRun<Weight>& run = step.weights[tile];
      scales[tile] = WEIGHTS_ARE_SCALED ? scale_for<WARP_SIZE>(largest_in(run)) : 1.0f;
      weights[tile] = narrowed(run, reciprocal_of_binade(scales[tile]));
    }
#pragma unroll
    for (int run = 0; run < ROW_RUNS; run += 2) {
      const DepthRun<T> lower = ROW_RUNS > 1 ? step.rows[(run + 1) % ROW_RUNS] : DepthRun<T>{};
      Accumulator<RUN_ROWS> scaled[FEATURE_TILES] = {};
      auto& sums = WEIGHTS_ARE_SCALED ? scaled : tiles[run / 2];
      // All products with one fragment follow each other, or ptxas puts it together anew for each.
#pragma unroll
      for (int pair = 0; pair < DEPTH_RUN / 2; pair += 2) {
        const Fragment rows = fragment_of(step.rows[run], lower, pair);
#pragma unroll
        for (int tile = 0; tile < FEATURE_TILES; ++tile) {
          mma<T>(sums[tile], rows, weights[tile].pairs[pair], weights[tile].pairs[pair + 1]);
        }
      }
#pragma unroll
      for (int n = 0; n < FEATURE_TILES * 4; ++n) {
        float& sum = tiles[run / 2][n / 4][n % 4];
        if (WEIGHTS_ARE_SCALED) sum += scales[n / 4] * scaled[n / 4][n % 4];
        if (ROW_RUNS == 1 && n % 4 >= 2) sum = 0.0f;  // which frees its register
      }
    }
  }

  // One of the two adjacent columns that a thread has of each tile.
  __device__ float at(int run, int tile, int column) {
    return tiles[run / 2][tile].in_row(run % 2, column);
  }
};
