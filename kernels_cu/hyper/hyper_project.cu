// The sums behind a hyper-connection's gates, over one split of the columns: the product of a
// token's streams with each row of the weight, then the sum of their squares. If it UPDATES, the
// streams first take in the last block's result, and are written back.
//
// A warp takes 16 tokens. A block's warps take other tokens, and so share the weight in L1. Memory
// bounds the speed.
//
// Constants: those of streams.cuh, Weight (element type), FEATURES (its rows), UPDATES.

#include "common/ptx/sync.cuh"
#include "common/reduce.cuh"
#include "hyper/streams.cuh"
#include "norm/unit.cuh"

constexpr int FEATURE_TILES = ceil_div(FEATURES, RUN_ROWS);

struct Params {
  Rows<const T> streams;  // [token, STREAMS, hidden]
  Update update;
  Rows<const Weight> weight;  // [FEATURES, STREAMS * hidden]
  Rows<float> partials;       // [token, split, FEATURES + 1]
  int tokens;
  int hidden;
  int split_columns;
};

// One of a thread's two tokens.
struct Token {
  int index;
  bool exists;
  Mixer mix = {};
  float squares = 0.0f;

  __device__ Token(const Params& p, int index) : index(index), exists(index < p.tokens) {
    if (UPDATES && exists) mix.load(p.update, index);
  }

  __device__ Runs runs(const Params& p, int start, int end) const {
    const Runs old = Runs::load(p.streams, index, start, end, exists);
    if (!UPDATES) return old;
    return mix(old, load_run<PIECE>(exists ? p.update.y.row(index) : nullptr, start, end));
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    hyper_project(const __grid_constant__ Params p) {
  const int first_token = (blockIdx.x * (THREADS / WARP_SIZE) + threadIdx.x / WARP_SIZE) * FRAGMENT;
  const int split = blockIdx.y, end = min((split + 1) * p.split_columns, p.hidden);
  release_next_kernel();
  wait_for_prior_kernel();
  if (first_token >= p.tokens) return;

  Token tokens[] = {{p, first_token + run_row()}, {p, first_token + run_row() + RUN_ROWS}};
  Accumulator<RUN_ROWS> sums[FEATURE_TILES] = {};
  for (int step = split * p.split_columns; step < end; step += RUN_STEP) {
    const int start = step + run_start();
    const Runs runs[] = {tokens[0].runs(p, start, end), tokens[1].runs(p, start, end)};
#pragma unroll
    for (int i = 0; i < STREAMS; ++i) {
      const Terms<T> upper(runs[0].streams[i]), lower(runs[1].streams[i]);
#pragma unroll
      for (int tile = 0; tile < FEATURE_TILES; ++tile) {
        const int feature = tile * RUN_ROWS + run_row();
        const Weight* row = feature < FEATURES ? p.weight.row(feature) + i * p.hidden : nullptr;
        multiply_terms(sums[tile], upper, lower, Terms<Weight>(load_run<PIECE>(row, start, end)));
      }
      tokens[0].squares += sum_of_squares(runs[0].streams[i]);
      tokens[1].squares += sum_of_squares(runs[1].streams[i]);
    }
#pragma unroll
    for (int half = 0; UPDATES && half < 2; ++half) {
      if (tokens[half].exists)
        runs[half].store(p.update.new_streams, tokens[half].index, start, end);
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float squares = reduce_lanes<ROW_LANES>(tokens[half].squares, Sum());
    if (!tokens[half].exists) continue;
    float* partials = p.partials.row(tokens[half].index, split);
    if (run_start() == 0) store_word(partials + FEATURES, squares);
#pragma unroll
    for (int i = 0; i < 2 * FEATURE_TILES; ++i) {
      const int feature = i / 2 * RUN_ROWS + sums[0].column(i % 2);
      if (feature < FEATURES) store_word(partials + feature, sums[i / 2].in_row(half, i % 2));
    }
  }
}
