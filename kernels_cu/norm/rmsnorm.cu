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
constexpr bool IS_HELD_AS_READ = !HAS_MANY_TILES && GATING == Gating::none;

// The norm between a model's layers, for which latency counts.
constexpr bool IS_PLAIN_RMS_NORM = IS_HELD_AS_READ && !CENTERS && HAS_WEIGHT && !HAS_BIAS &&
                                   !HAS_INPUT_BIAS && THREAD_VECTORS == 2 && ROW_THREADS >= 128 &&
                                   sizeof(Output) == sizeof(Rows<T>);

// Unless they are held to 40 and 64 registers, these take a few more, and an SM has a block less.
constexpr bool IS_LEAN = IS_HELD_AS_READ && !ADD_RESIDUAL && sizeof(T) == 2 && sizeof(Weight) == 2;
constexpr int MIN_BLOCKS = IS_LEAN && IS_PLAIN_RMS_NORM                ? 1536 / THREADS
                           : IS_LEAN && CENTERS && THREAD_VECTORS == 4 ? 1024 / THREADS
                                                                       : 0;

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
  Tile<float> gate;  // after its activation

  __device__ void center(float mean, Columns columns) {
#pragma unroll
    for (int v = 0; v < THREAD_VECTORS; ++v) {
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) u.vectors[v][i] -= columns.has(v) ? mean : 0.0f;
    }
  }

  // ptxas would ask for the weight only once x has come, unless the row's sum seems to need it.
  __device__ float zero_after_weight(uint32_t width) const {
    uint32_t zero = width >> 31;
#pragma unroll
    for (const auto& vector : weight.vectors) zero &= vector.pairs[0];
    return __uint_as_float(zero);
  }

  __device__ Tile<float> gated(const Tile<float>& values) const {
    return combine_tiles(values, gate, [](float x, float factor) { return x * factor; });
  }

  __device__ Tile<T> result(float rstd, float weight_offset) const {
    Tile<float> y = scaled(u, rstd, weight, HAS_WEIGHT ? weight_offset : 1.0f);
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
    if (GATING != Gating::none) {
      const Tile<float> z = convert_tile<float>(load_tile(gate, columns));
      held.gate = combine_tiles(z, z, [](float z, float) { return activate<ACTIVATION>(z); });
    }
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

  __device__ Held read_centered(Columns columns, float mean) const {
    Held held = read<false>(columns);
    if (CENTERS) held.center(mean, columns);
    return held;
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

// Leaves the row's last tile, centered, in `held` and `columns`.
template <bool IS_FIRST_PASS>
__device__ __forceinline__ Moments measure(const Params& p, const Row& row, Held& held,
                                           Columns& columns) {
  float sum = 0.0f, mean = 0.0f;
  for (columns.start = 0;; columns.start += TILE) {
    if (IS_FIRST_PASS || CENTERS || !IS_HELD_AS_READ) {
      held = row.read<IS_FIRST_PASS>(columns);
    } else {
      held.u = in_unit(held.u, row.unit);
    }
    sum += CENTERS ? sum_over(held.u, [](float u) { return u; }) : sum_of_squares(held.u);
    if (!HAS_MANY_TILES || columns.start + TILE >= p.grid.width) break;
  }
  if (IS_FIRST_PASS && IS_PLAIN_RMS_NORM) sum += held.zero_after_weight(p.grid.width);
  if (CENTERS) {  // a second pass, since E[u^2] - E[u]^2 cancels where the mean is large
    mean = row_mean(sum, p.count, 1);
    held.center(mean, columns);
    sum = sum_of_squares(held.u);
    for (Columns c = {0, columns.end}; HAS_MANY_TILES && c.start < columns.start; c.start += TILE) {
      sum += sum_of_squares(row.read_centered(c, mean).u);
    }
  }
  return {mean, row_mean(sum, p.count, 0) + p.eps * row.unit * row.unit};
}

// Rows that share a warp are measured again together, each in the unit that it needs.
__device__ bool must_measure_again(Moments moments) {
  if (!MAY_LEAVE_RANGE) return false;
  const bool is_off = needs_unit(moments.mean_square);
  return ROW_THREADS < WARP_SIZE ? __any_sync(FULL_WARP, is_off) : is_off;
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    rmsnorm(const __grid_constant__ Params p) {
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
  Moments moments = measure<true>(p, row, held, columns);
  if (__builtin_expect(must_measure_again(moments), false)) {
    if (ROW_THREADS > WARP_SIZE) __syncthreads();  // all have read the warps' sums
    row.unit = unit_for(moments.mean_square);
    moments = measure<false>(p, row, held, columns);
  }
  const float rstd = rsqrtf(moments.mean_square);
  if (KEEPS_RSTD && columns.end > 0 && threadIdx.x % ROW_THREADS == 0) {
    store_word(index.in(p.rstd), rstd * row.unit);
  }

  for (;; held = row.read_centered(columns, moments.mean)) {
    if (CENTERS) row.read_factors(held, columns);
    p.output.write(place, held.result(rstd, p.weight_offset));
    if (!HAS_MANY_TILES || columns.start == 0) break;
    columns.start -= TILE;
  }
}
