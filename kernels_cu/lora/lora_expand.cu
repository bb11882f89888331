// y[row, the columns of a part] += scale b[the row's adapter, those columns] low[row, part].
//
// A warp takes 32 columns, in such an order that a thread's sums are one run of y. Reading and
// writing y bounds the speed.
//
// Constants: those of adapters.cuh, Y_PIECE (elements that the parts of y are aligned to).

#include "common/ptx/sync.cuh"
#include "lora/adapters.cuh"

constexpr int MAX_PARTS = 8;
constexpr int MIN_BLOCKS = (LOW_IS_SCALED ? 384 : 512) / THREADS;  // 168 or 128 registers each
static_assert(2 * FEATURE_TILES == RUN);

struct Params {
  Adapters adapters;
  Rows<const Low> low;   // [row, part, r]
  Rows<const Weight> b;  // [adapter, expert, column, r]
  Floats scales;         // [adapter]
  Rows<T> y;
  int widths[8];  // of the parts, then zeros
};

// A warp's columns. None are left for it if `first` is `end`.
struct Columns {
  int part = 0;
  int first = 0;
  int end = 0;  // of the part

  __device__ explicit Columns(const Params& p) {
    int skipped = (blockIdx.y * (THREADS / WARP_SIZE) + threadIdx.x / WARP_SIZE) * RUN_STEP;
    for (; part < MAX_PARTS; ++part, first = end) {
      end += p.widths[part];
      if (skipped < p.widths[part]) break;
      skipped -= ceil_div(p.widths[part], RUN_STEP) * RUN_STEP;
    }
    if (part < MAX_PARTS) first += skipped;
  }

  // The one whose row of b a thread loads for a tile.
  __device__ int of_tile(int tile) const {
    return first + run_row() / 2 * RUN + 2 * tile + run_row() % 2;
  }
};

// What lies past an adapter's rank may be anything, NaN included.
__device__ Run<Weight> load_ranks(const Weight* row, int start, int rank) {
  Run<Weight> run = load_run<PIECE>(row, start, rank);
  if (rank % PIECE != 0) {
#pragma unroll
    for (int i = 0; i < RUN; ++i) run[i] = start + i < rank ? run[i] : Weight{};
  }
  return run;
}

// For a whole row of `low`.
__device__ float scale_of(const Low* row, int rank) {
  float largest = LEAST_MAGNITUDE;
  for (int r = 0; r < rank; r += RUN_STEP) {
    largest = largest_in(load_run<RUN>(row, r + run_start(), rank), largest);
  }
  return scale_for<ROW_LANES>(largest);
}

// Leaves in `scales` what each row of the sums must be multiplied by.
__device__ Sums multiply(const Params& p, const Group& group, const Columns& columns,
                         float (&scales)[ROW_RUNS]) {
  const auto low_row = [&](int run) {
    return group.has(run) ? p.low.row(group.row(run), columns.part) : nullptr;
  };
#pragma unroll
  for (int run = 0; run < ROW_RUNS; ++run) {
    scales[run] = LOW_IS_SCALED ? scale_of(low_row(run), group.rank) : 1.0f;
  }
  Sums sums;
  for (int r = 0; r < group.rank; r += RUN_STEP) {
    Operands step;
#pragma unroll
    for (int tile = 0; tile < FEATURE_TILES; ++tile) {
      const int column = columns.of_tile(tile);
      const Weight* row = p.b.row(group.adapter, group.expert, column);
      step.weights[tile] =
          load_ranks(column < columns.end ? row : nullptr, r + run_start(), group.rank);
    }
#pragma unroll
    for (int run = 0; run < ROW_RUNS; ++run) {
      const Run<Low> low = load_run<RUN>(low_row(run), r + run_start(), group.rank);
      step.rows[run] = narrowed(low, 1.0f / scales[run]);
    }
    sums.add(step);
  }
  return sums;
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    lora_expand(const __grid_constant__ Params p) {
  const Columns columns(p);
  const int start = columns.first + run_start();
  release_next_kernel();
  wait_for_prior_kernel();
  if (columns.first == columns.end) return;

  p.adapters.for_own_groups([&](const Group& group) {
    const float scale = p.scales[group.adapter];
    Run<T> old[ROW_RUNS];
#pragma unroll
    for (int run = 0; run < ROW_RUNS; ++run) {
      const T* row = group.has(run) ? p.y.row(group.row(run)) : nullptr;
      old[run] = load_run<Y_PIECE>(row, start, columns.end);
    }
    float row_scales[ROW_RUNS];
    Sums sums = multiply(p, group, columns, row_scales);
#pragma unroll
    for (int run = 0; run < ROW_RUNS; ++run) {
      if (!group.has(run)) continue;
      const float factor = LOW_IS_SCALED ? scale * row_scales[run] : scale;
      Run<float> values = to_floats(old[run]);
#pragma unroll
      for (int i = 0; i < RUN; ++i) values[i] = fmaf(factor, sums.at(run, i / 2, i % 2), values[i]);
      store_run<Y_PIECE>(p.y.row(group.row(run)), start, columns.end, from_floats<T>(values));
    }
  });
}
