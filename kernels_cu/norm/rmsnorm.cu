// Every norm along a row:
//   u = x + input_bias + residual      (rounded to Residual, and stored, if there is one)
//   y = (u - mean) / sqrt(sum((u - mean)^2) / count + eps) * (weight + weight_offset) + bias
// The mean is 0 unless the norm CENTERS. A gate's activation multiplies u or y, as GATING says.
//
// ROW_THREADS threads share a row: part of a warp for narrow rows, else the block. They hold one
// tile of it in registers, so a row of up to TILE elements is read once and memory bounds the
// speed. Of a wider row, all tiles but one are read again for each further pass. A row whose
// squares leave the range of float32 is measured once more, in another unit.
//
// Constants: T, Residual, Weight (element types), CENTERS, GATING, ACTIVATION, ADD_RESIDUAL,
// HAS_INPUT_BIAS, HAS_WEIGHT, HAS_BIAS, HAS_MANY_TILES, KEEPS_RSTD, and those of the included
// files.

#include "common/activation.cuh"
#include "common/ptx/sync.cuh"
#include "common/reduce.cuh"
#include "common/row_output.cuh"
#include "norm/row_input.cuh"
#include "norm/statistics.cuh"

constexpr bool MAY_LEAVE_RANGE = !is_same<T, float16> || !is_same<Residual, float16>;

struct Params {
  Input input;
  Rows<Residual> residual;
  Rows<const Weight> weight;  // may differ from row to row, as may the bias
  TileGrid grid;
  float count;
  float eps;
  float weight_offset;
  Output output;
  Rows<const Weight> bias;
  Rows<const T> gate;
  Rows<float> rstd;
  const T* input_bias;
};

struct Shared {
  float warp_sums[2][THREADS / WARP_SIZE];
};

// What a thread holds of one tile. It is loaded together, to wait for all at once.
struct Held {
  Tile<float> u;
  Tile<Weight> weight, bias;
  Tile<T> gate;

  __device__ Tile<float> gated(const Tile<float>& values) const {
    return combine_tiles(values, gate,
                         [](float x, float z) { return x * activate<ACTIVATION>(z); });
  }

  __device__ Tile<float> centered(float mean, Columns columns) const {
    Tile<float> deviations = u;
#pragma unroll
    for (int v = 0; v < THREAD_VECTORS; ++v) {
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) deviations.vectors[v][i] -= columns.has(v) ? mean : 0.0f;
    }
    return deviations;
  }

  __device__ float first_sum() const {
    return CENTERS ? sum_over(u, [](float x) { return x; }) : sum_of_squares(u);
  }

  __device__ Tile<T> result(float mean, float rstd, float weight_offset, Columns columns) const {
    Tile<float> y = CENTERS ? centered(mean, columns) : u;
    y = scaled(y, rstd, weight, HAS_WEIGHT ? weight_offset : 1.0f);
    if (HAS_BIAS) y = combine_tiles(y, bias, Sum{});
    return convert_tile<T>(GATING == Gating::output ? gated(y) : y);
  }
};

struct Row {
  const T* x;
  Residual* residual;
  const T* input_bias;
  const Weight* weight;
  const Weight* bias;
  const T* gate;
  float unit = 1.0f;  // of what later passes read

  // Those of a norm that centers are read last, to keep fewer registers through its two sums.
  __device__ void read_factors(Held& held, Columns columns) const {
    if (HAS_WEIGHT) held.weight = load_tile(weight, columns);
    if (HAS_BIAS) held.bias = load_tile(bias, columns);
  }

  // On a later pass, the residual already holds u.
  template <bool IS_FIRST_PASS>
  __device__ Held read(Columns columns) const {
    constexpr bool ADDS = IS_FIRST_PASS || !ADD_RESIDUAL;
    Held held = {};
    const Tile<T> inputs = ADDS ? load_tile(x, columns) : Tile<T>{};
    const Tile<Residual> earlier = ADD_RESIDUAL ? load_tile(residual, columns) : Tile<Residual>{};
    if (!CENTERS) read_factors(held, columns);
    if (GATING != Gating::none) held.gate = load_tile(gate, columns);
    held.u = ADDS ? convert_tile<float>(inputs) : convert_tile<float>(earlier);
    if (ADDS && HAS_INPUT_BIAS)
      held.u = combine_tiles(held.u, load_tile(input_bias, columns), Sum{});
    if (ADDS && ADD_RESIDUAL) {
      const auto sums = convert_tile<Residual>(combine_tiles(held.u, earlier, Sum{}));
      store_tile(residual, columns, sums);
      held.u = convert_tile<float>(sums);
    }
    if (GATING == Gating::input) held.u = held.gated(held.u);
    if (!IS_FIRST_PASS) held.u = in_unit(held.u, unit);
    return held;
  }

  // Adds up `term(tile, its columns)` over the last tile, which is held, and those before it.
  template <typename Term>
  __device__ float sum(const Held& last, Columns columns, Term term) const {
    float sum = term(last, columns);
    for (Columns c = {0, columns.end}; HAS_MANY_TILES && c.start < columns.start; c.start += TILE) {
      sum += term(read<false>(c), c);
    }
    return sum;
  }
};

__device__ float row_mean(float sum, float count, int turn) {
  const auto per_warp = shared_memory<Shared>().warp_sums[turn];
  return __fdividef(reduce_row<ROW_THREADS>(sum, Sum{}, per_warp), count);
}

struct Moments {
  float mean;
  float mean_square;  // of the deviations, plus eps
};

// From each thread's `Held::first_sum` over all tiles.
__device__ __forceinline__ Moments moments_of(const Params& p, const Row& row, const Held& held,
                                              Columns columns, float sum) {
  float mean = 0.0f;
  if (CENTERS) {  // a second pass, since E[u^2] - E[u]^2 cancels where the mean is large
    mean = row_mean(sum, p.count, 1);
    sum = row.sum(held, columns, [&](const Held& tile, Columns c) {
      return sum_of_squares(tile.centered(mean, c));
    });
  }
  return {mean, row_mean(sum, p.count, 0) + p.eps * row.unit * row.unit};
}

extern "C" __global__ void __launch_bounds__(THREADS) rmsnorm(const __grid_constant__ Params p) {
  Place place = p.grid.locate(blockIdx.x, 0);
  Columns& columns = place.columns;
  const RowIndex index = place.index;
  Row row = {index.in(p.input.rows), index.in(p.residual), p.input_bias,
             index.in(p.weight),     index.in(p.bias),     index.in(p.gate)};
  release_next_kernel();
  if (blockIdx.x == 0) {  // unlike x, these are seldom in L2
    if (HAS_WEIGHT) prefetch_tile(row.weight, columns);
    if (HAS_BIAS) prefetch_tile(row.bias, columns);
  }
  wait_for_prior_kernel();
  row.x = p.input.fetch(row.x, p.grid.width);

  Held held;
  float sum = 0.0f;
  for (;; columns.start += TILE) {
    held = row.read<true>(columns);
    sum += held.first_sum();
    if (!HAS_MANY_TILES || columns.start + TILE >= p.grid.width) break;
  }
  Moments moments = moments_of(p, row, held, columns, sum);
  const bool is_off = MAY_LEAVE_RANGE && needs_unit(moments.mean_square);
  if (MAY_LEAVE_RANGE && (ROW_THREADS < WARP_SIZE ? __any_sync(FULL_WARP, is_off) : is_off)) {
    if (ROW_THREADS > WARP_SIZE) __syncthreads();  // all have read the warps' sums
    row.unit = unit_for(moments.mean_square);
    held.u = in_unit(held.u, row.unit);
    sum = row.sum(held, columns, [](const Held& tile, Columns) { return tile.first_sum(); });
    const Moments again = moments_of(p, row, held, columns, sum);
    if (is_off) moments = again;
  }
  const float rstd = rsqrtf(moments.mean_square);
  if (KEEPS_RSTD && columns.end > 0 && threadIdx.x % ROW_THREADS == 0) {
    store_word(index.in(p.rstd), rstd * row.unit);
  }

  for (;; held = row.read<false>(columns)) {
    if (CENTERS) row.read_factors(held, columns);
    p.output.write(place, held.result(moments.mean, rstd, p.weight_offset, columns));
    if (!HAS_MANY_TILES || columns.start == 0) break;
    columns.start -= TILE;
  }
}
