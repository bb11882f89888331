// y[row, the columns of a part] += scale b[the row's adapter, those columns] low[row, part].
//
// A warp takes FEATURE_TILES times 8 columns, in such an order that a thread's sums are runs of y.
//
// Constants: those of adapters.cuh, Y_PIECE (elements that the parts of y are aligned to),
// HAS_RANKS (without it, all are max_rank).
#pragma once

#include "lora/adapters.cuh"

constexpr int MAX_PARTS = 8;
constexpr int WARP_COLUMNS = FEATURE_TILES * RUN_ROWS;
constexpr int Y_RUNS = WARP_COLUMNS / RUN_STEP, RUN_TILES = RUN / 2;

struct Params {
  Adapters adapters;
  Rows<const Low> low;   // [row, part, r]
  Rows<const Weight> b;  // [adapter, expert, column, r]
  Floats scales;         // [adapter]
  Rows<T> y;
  int widths[8];  // of the parts, then zeros
  int stretches;  // of Columns, in all parts
};

// Each part is cut into stretches of so many columns. `width` runs to the part's end.
struct Columns {
  int part = 0;
  int first = 0;
  int width;

  __device__ Columns(const Params& p, uint32_t index, uint32_t stretch) {
    uint32_t skipped = index * stretch;
#pragma unroll 1
    for (; part < MAX_PARTS - 1 && skipped >= p.widths[part]; first += p.widths[part++]) {
      skipped -= ceil_div(p.widths[part], stretch) * stretch;
    }
    first += skipped;
    width = p.widths[part] - skipped;
  }
};

// Of a warp's columns, the one whose row of b a thread loads for a tile is the sum of these two.
__device__ inline int thread_column() { return run_row() / 2 * RUN + run_row() % 2; }
__device__ constexpr int tile_column(int tile) {
  return tile / RUN_TILES * RUN_STEP + tile % RUN_TILES * 2;
}

// What lies past an adapter's rank may be anything, NaN included.
__device__ inline void clear_past_rank(Operands& step, int start, int rank) {
  using Bits = TypeIf<sizeof(Weight) == 2, uint16_t, uint32_t>;
  DepthRun<Bits> kept;
#pragma unroll
  for (int i = 0; i < DEPTH_RUN; ++i) kept[i] = start + i < rank ? ~Bits{} : 0;
#pragma unroll
  for (DepthRun<Weight>& run : step.weights) {
#pragma unroll
    for (int i = 0; i < sizeof(kept) / sizeof(uint32_t); ++i) run.pairs[i] &= kept.pairs[i];
  }
}

// A group's sums, and how they reach y.
class Update {
 public:
  __device__ Update(const Params& p, const Group& group, int part)
      : rank(group.rank), scale(p.scales[group.adapter]) {
#pragma unroll
    for (int run = 0; LOW_IS_SCALED && run < ROW_RUNS; ++run) {
      const Low* low = p.low.row(group.rows[run], part);
      float largest = LEAST_MAGNITUDE;
      for (int r = depth_start(); group.has(run) && r < rank; r += DEPTH_STEP) {
        largest = largest_in(load<DEPTH_RUN>(low + r), largest);
      }
      units[run] = scale_for<ROW_LANES>(largest);
    }
  }

  __device__ DepthRun<T> operand(int run, const DepthRun<Low>& low) const {
    return narrowed(low, LOW_IS_SCALED ? 1.0f / units[run] : 1.0f);
  }

  // The thread's operands start at this rank.
  __device__ void add(Operands& step, int start) {
    if (HAS_RANKS && rank % PIECE != 0) clear_past_rank(step, start, rank);
    sums.add(step);
  }

  // One of the thread's Y_RUNS in a row.
  __device__ Run<T> applied_to(const Run<T>& old, int run, int index) {
    const float factor = LOW_IS_SCALED ? scale * units[run] : scale;
    Run<float> values = to_floats(old);
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      values[i] = fmaf(factor, sums.at(run, index * RUN_TILES + i / 2, i % 2), values[i]);
    }
    return from_floats<T>(values);
  }

 private:
  const int rank;
  const float scale;
  float units[ROW_RUNS];  // in which the rows of `low` count, if LOW_IS_SCALED
  Sums sums;
};
