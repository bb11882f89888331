// The sums behind a hyper-connection's gates, over one split of the columns: the product of a
// token's streams with each row of the weight, then the sum of their squares. If it UPDATES, the
// streams first take in the last block's result, and are written back.
//
// A block stays with its split, and goes through tiles of 16 tokens, each of which arrives while
// the one before is worked on. Its warps stand side by side, with RUN_STEP columns each. If it
// KEEPS_WEIGHT, they cut that into bfloat16 terms only once. Memory bounds the speed, closely
// followed by the arithmetic.
//
// Constants: those of streams.cuh, Weight (element type), FEATURES (its rows), UPDATES,
// KEEPS_WEIGHT.

#include "common/ptx/sync.cuh"
#include "common/reduce.cuh"
#include "common/run_stage.cuh"
#include "hyper/streams.cuh"
#include "norm/unit.cuh"

constexpr int WARPS = THREADS / WARP_SIZE, COLUMNS = WARPS * RUN_STEP;
constexpr int TILE_TOKENS = 2 * RUN_ROWS, SUMS = FEATURES + 1;

// The weight is the products' left side. A slice is one term of 8 features, and two make a
// Fragment.
constexpr int FEATURE_TILES = ceil_div(FEATURES, RUN_ROWS), TERMS = Terms<Weight>::COUNT;
constexpr int SLICES = FEATURE_TILES * TERMS, SLICE_PAIRS = ceil_div(SLICES, 2);

struct Params {
  Rows<const T> streams;  // [token, STREAMS, hidden]
  Update update;
  Rows<const Weight> weight;  // [FEATURES, STREAMS * hidden]
  Rows<float> partials;       // [token, split, SUMS]
  int tokens;
  int hidden;
};

struct Shared {
  Fragment weight[KEEPS_WEIGHT ? STREAMS * SLICE_PAIRS * 2 : 1][THREADS];
  RunStage<T, TILE_TOKENS, COLUMNS> rows[STREAMS + UPDATES];  // of the streams, then of y
  alignas(16) Mixer mixers[TILE_TOKENS];
  float sums[WARPS][TILE_TOKENS][SUMS];
};

__device__ int first_column() { return blockIdx.x * COLUMNS; }
__device__ int own_start() { return threadIdx.x / WARP_SIZE * RUN_STEP + run_start(); }
__device__ int own_column() { return first_column() + own_start(); }

// A thread's part of the weight for one stream.
struct StreamWeight {
  Fragment halves[SLICE_PAIRS][2] = {};  // of a RUN_STEP

  __device__ static StreamWeight cut(const Params& p, int stream) {
    StreamWeight weight;
#pragma unroll
    for (int tile = 0; tile < FEATURE_TILES; ++tile) {
      const int feature = tile * RUN_ROWS + run_row(), end = feature < FEATURES ? p.hidden : 0;
      const Weight* row = p.weight.row(feature) + stream * p.hidden;
      const Terms<Weight> cut(load_run<PIECE>(row, own_column(), end));
#pragma unroll
      for (int i = 0; i < TERMS * RUN / 2; ++i) {
        const int slice = tile * TERMS + i / (RUN / 2), pair = i % (RUN / 2);
        weight.halves[slice / 2][pair / 2][pair % 2 * 2 + slice % 2] =
            cut.terms[slice % TERMS].pairs[pair];
      }
    }
    return weight;
  }

  // Calls `visit(in registers, in shared memory)`. No thread reads another's.
  template <typename Function>
  __device__ void pair_up(int stream, Function visit) {
#pragma unroll
    for (int i = 0; i < SLICE_PAIRS * 2; ++i) {
      visit(halves[i / 2][i % 2],
            shared_memory<Shared>().weight[stream * SLICE_PAIRS * 2 + i][threadIdx.x]);
    }
  }
};

__device__ void prefetch_weight(const Params& p) {
  for (int row = run_row(); row < FEATURES && own_column() < p.hidden; row += RUN_ROWS) {
#pragma unroll
    for (int i = 0; i < STREAMS; ++i) prefetch_l2(p.weight.row(row) + i * p.hidden + own_column());
  }
}

__device__ void keep_weight(const Params& p) {
  StreamWeight weights[STREAMS];
#pragma unroll
  for (int i = 0; i < STREAMS; ++i) weights[i] = StreamWeight::cut(p, i);
#pragma unroll
  for (int i = 0; i < STREAMS; ++i) {
    weights[i].pair_up(i, [](const Fragment& held, Fragment& kept) { kept = held; });
  }
}

__device__ StreamWeight weight_of(const Params& p, int stream) {
  // Were the stream known to stay the same, the address of each row would take up registers.
  if (!KEEPS_WEIGHT) return StreamWeight::cut(p, computed_once(stream));
  StreamWeight weight;
  weight.pair_up(stream, [](Fragment& held, const Fragment& kept) { held = kept; });
  return weight;
}

__device__ void fetch_tile(const Params& p, int first_token, Shared& shared) {
  constexpr int GATES = sizeof(Mixer) / sizeof(float);
  const int width = p.hidden - first_column(), height = p.tokens - first_token;
#pragma unroll
  for (int i = 0; i < STREAMS + UPDATES; ++i) {
    const Rows<const T>& array = i < STREAMS ? p.streams : p.update.y;
    const T* corner = array.row(first_token, i % STREAMS) + first_column();
    shared.rows[i].fill<PIECE>(corner, array.strides[0], width, height);
  }
#pragma unroll
  for (int first = 0; UPDATES && first < TILE_TOKENS * GATES; first += THREADS) {
    const uint32_t index = first + threadIdx.x, row = index / GATES;
    if (row >= TILE_TOKENS || (!HAS_COMB && index % GATES >= STREAMS)) continue;
    cp_async<sizeof(float)>(reinterpret_cast<float*>(shared.mixers) + index,
                            p.update.gate(first_token + row, index % GATES), int(row) < height);
  }
  cp_async_commit();
}

// Leaves a warp's sums for its two halves of the tile. Tensor cores truncate, so each term of the
// weight has sums of its own.
__device__ void multiply(const Params& p, const Runs (&runs)[2], float (&out)[TILE_TOKENS][SUMS]) {
  Accumulator<RUN_ROWS> sums[2][SLICE_PAIRS] = {};
  float squares[2] = {};
#pragma unroll
  for (int i = 0; i < STREAMS; ++i) {
    const StreamWeight weight = weight_of(p, i);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      squares[half] += sum_of_squares(runs[half].streams[i]);
      const Terms<T> cut(runs[half].streams[i]);
#pragma unroll
      for (int term = 0; term < cut.COUNT; ++term) {
        const uint32_t* pairs = cut.terms[term].pairs;
#pragma unroll
        for (int n = 0; n < 2 * SLICE_PAIRS; ++n) {
          const int pair = n % SLICE_PAIRS, step = n / SLICE_PAIRS;
          mma<bfloat16>(sums[half][pair], weight.halves[pair][step], pairs[2 * step],
                        pairs[2 * step + 1]);
        }
      }
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = reduce_lanes<ROW_LANES>(squares[half], Sum());
    if (run_start() == 0) out[half * RUN_ROWS + run_row()][FEATURES] = total;
#pragma unroll
    for (int n = 0; n < 2 * FEATURE_TILES; ++n) {
      const int tile = n / 2, feature = tile * RUN_ROWS + run_row();
      float sum = 0.0f;
#pragma unroll
      for (int slice = (tile + 1) * TERMS - 1; slice >= tile * TERMS; --slice) {
        sum += sums[half][slice / 2].in_row(slice % 2, n % 2);
      }
      if (feature < FEATURES) out[half * RUN_ROWS + sums[0][0].column(n % 2)][feature] = sum;
    }
  }
}

__device__ void write_partials(const Params& p, int first_token, const Shared& shared) {
#pragma unroll
  for (int first = 0; first < TILE_TOKENS * SUMS; first += THREADS) {
    const uint32_t row = (first + threadIdx.x) / SUMS, feature = (first + threadIdx.x) % SUMS;
    if (row >= min(p.tokens - first_token, TILE_TOKENS)) break;
    float sum = 0.0f;
#pragma unroll
    for (const auto& of_warp : shared.sums) sum += of_warp[row][feature];
    store_word(p.partials.row(first_token + row, blockIdx.x) + feature, sum);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    hyper_project(const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  const int first = blockIdx.y * TILE_TOKENS, stride = gridDim.y * TILE_TOKENS;
  release_next_kernel();
  prefetch_weight(p);
  wait_for_prior_kernel();

  fetch_tile(p, first, shared);
  if (KEEPS_WEIGHT) keep_weight(p);
  for (int token = first;; token += stride) {
    cp_async_wait<0>();
    __syncthreads();
    if (token > first) write_partials(p, token - stride, shared);
    if (token >= p.tokens) return;

    Runs runs[2];
    Run<T> y[2];
    Mixer mixers[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = half * RUN_ROWS + run_row();
#pragma unroll
      for (int i = 0; i < STREAMS + UPDATES; ++i) {
        (i < STREAMS ? runs[half].streams[i] : y[half]) = shared.rows[i].run(row, own_start());
      }
      if (UPDATES) mixers[half] = shared.mixers[row];
    }
    __syncthreads();
    if (token + stride < p.tokens) fetch_tile(p, token + stride, shared);

#pragma unroll
    for (int half = 0; UPDATES && half < 2; ++half) {
      const int own = token + half * RUN_ROWS + run_row();
      runs[half] = mixers[half](runs[half], y[half]);
      runs[half].store(p.update.new_streams, own, own_column(), own < p.tokens ? p.hidden : 0);
    }
    multiply(p, runs, shared.sums[threadIdx.x / WARP_SIZE]);
  }
}
