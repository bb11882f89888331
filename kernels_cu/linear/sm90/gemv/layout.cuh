// How the GEMV deals a product out (ops/linear/sm90/gemv.py), and its shared memory.
//
// A block has an equal share of the outputs, and takes their rows of the weight in strips of 16. A
// stage holds one step of a strip, and each of the WARPS consumers takes WARP_DEPTH of that step.
//
// Constants: those of linear/problem.cuh, WARPS, WARP_DEPTH, STEPS (that cover the depth), STAGES,
// BLOCK_ROWS (the most), OUT_VECTOR (shares are multiples of it), SPAN (a power of two that divides
// WARP_DEPTH and the groups), Held (the type that x is held in, and codes are decoded to).
#pragma once

#include "common/pipeline.cuh"
#include "common/tile.cuh"
#include "linear/decode.cuh"

constexpr int STRIP_ROWS = 16;
constexpr int RUN = 32;
constexpr int STEP_DEPTH = WARPS * WARP_DEPTH;
constexpr int STEP_BYTES = STEP_DEPTH * WeightFormat::BITS / 8;
constexpr int CONSUMER_THREADS = WARPS * WARP_SIZE;
constexpr int PRODUCERS = THREADS / WARP_SIZE - WARPS;
static_assert(PRODUCERS <= STAGES, "or one might run a whole lap ahead");

// A row has an entry in a stage's tables for each span. A lossless row's header takes their place.
constexpr int ENTRIES =
    WeightFormat::IS_LOSSLESS ? sizeof(lossless::RowDecoder) / sizeof(int) : STEP_DEPTH / SPAN;
constexpr bool HAS_SCALES = WEIGHT_GROUP > 0 || WeightFormat::IS_LOSSLESS;

// The padding puts what a warp reads at once in different banks.
constexpr int CODE_PITCH = STEP_BYTES + (WeightFormat::IS_LOSSLESS ? 32 : 16);
constexpr int TABLE_PITCH = STRIP_ROWS + 4;

struct alignas(LINE_BYTES) Stage {
  uint8_t codes[STRIP_ROWS * CODE_PITCH];
  float scales[HAS_SCALES ? ENTRIES * TABLE_PITCH : 1];
  uint32_t terms[WEIGHT_HAS_ZEROS ? ENTRIES * TABLE_PITCH : 1];
};

constexpr bool NARROWS_X = !is_same<Held, T>;
constexpr int X_RUNS = STEPS * STEP_DEPTH / RUN;
using HeldX = SharedTile<Held, X_RUNS, RUN>;
static_assert(STEP_DEPTH / RUN % 8 == 0, "each step has the same swizzle");

struct Shared {
  HeldX x;
  Stage stages[STAGES];
  alignas(16) float sums[WARPS][BLOCK_ROWS];
  alignas(8) float units[NARROWS_X ? X_RUNS : 1];  // what each run of x was divided by
  float squares[WARPS];
  Pipeline<STAGES> ring;
  Mbarrier summed;
};

__device__ inline Shared& shared() { return shared_memory<Shared>(); }

// A block's work. If the product is gated, its rows are the outputs' gates and then their ups.
struct Share {
  int first_output;
  int outputs;
  int matrix;

  __device__ static Share of(const Problem& problem) {
    const uint32_t vectors = problem.outputs / OUT_VECTOR;
    const uint32_t least = vectors / gridDim.x, spare = vectors % gridDim.x;
    const int first = blockIdx.x * least + min(blockIdx.x, spare);
    const int count = least + (blockIdx.x < spare);
    return {first * OUT_VECTOR, count * OUT_VECTOR, problem.layer.first_matrix()};
  }

  __device__ int rows() const { return outputs * OUTPUT_FEATURES; }
  __device__ int strips() const { return ceil_div(rows(), STRIP_ROWS); }
  __device__ static int feature(int output) { return output; }
};

// The row of the weight behind a row of the share.
template <typename AnyShare>
__device__ int weight_row(const Problem& problem, const AnyShare& share, int row) {
  const int part = GATED && row >= share.outputs;
  return part * problem.outputs + share.feature(share.first_output + row - part * share.outputs);
}
