// A hyper-connection's gates from the sums of hyper_project.cu, and the next block's input.
//
//   logit = scale (weight . rmsnorm(all streams)) + bias, in three parts: pre, post and comb
//   x     = sum over i of (sigmoid(pre[i]) + eps) streams[i], or if it NORMALIZES, its norm
//   post  = 2 sigmoid(post)
//   comb  = softmax(each row) + eps, whose columns and rows are then made to sum to one in turn
//
// A head has only the first part. A block takes a token, and the last tokens come first, since L2
// may still hold them. Memory bounds the speed.
//
// Constants: those of token_block.cuh, FEATURES (logits of a token).

#include "common/activation.cuh"
#include "common/ptx/sync.cuh"
#include "hyper/token_block.cuh"

constexpr bool IS_HEAD = FEATURES == STREAMS;
constexpr int SUMS = FEATURES + 1;

struct Params {
  Rows<const T> streams;       // [token, STREAMS, hidden]
  Rows<const float> partials;  // [token, split, SUMS]
  Floats scales;               // of each part
  Floats bias;
  Norm norm;
  Rows<T> x;
  Rows<float> post;  // [token, STREAMS]
  Rows<float> comb;  // [token, STREAMS, STREAMS]
  int hidden;
  int splits;
  int iterations;
  float eps;
};

struct Shared {
  float sums[WARPS][SUMS];
  float logits[FEATURES];
  float squares[WARPS];
};

__device__ void find_logits(const Params& p, int token, const Runs (&runs)[TILES], Shared& shared) {
  const int warp = threadIdx.x / WARP_SIZE;
  for (int feature = lane_index(); feature < SUMS; feature += WARP_SIZE) {
    float sum = 0.0f;
#pragma unroll 8
    for (int split = warp; split < p.splits; split += WARPS) {
      sum += load_word<float>(p.partials.row(token, split) + feature);
    }
    shared.sums[warp][feature] = sum;
  }
  __syncthreads();
  const auto total = [&](int feature) {
    float sum = 0.0f;
#pragma unroll
    for (const auto& sums : shared.sums) sum += sums[feature];
    return sum;
  };
  const auto own_squares = [&](float unit) {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < TILES * STREAMS; ++i) {
      sum += sum_of_squares(runs[i / STREAMS].streams[i % STREAMS], unit);
    }
    return sum;
  };
  const float factor =
      norm_factor(total(FEATURES), STREAMS * p.hidden, p.norm.eps, shared.squares, own_squares);
  for (int feature = threadIdx.x; feature < FEATURES; feature += THREADS) {
    const float normed = total(feature) * factor;
    shared.logits[feature] = normed * p.scales[min(feature / STREAMS, 2)] + p.bias[feature];
  }
  __syncthreads();
}

struct Square {
  float entries[STREAMS][STREAMS];

  __device__ explicit Square(const float* logits) {
#pragma unroll
    for (int i = 0; i < STREAMS; ++i, logits += STREAMS) {
      float top = logits[0];
#pragma unroll
      for (int j = 1; j < STREAMS; ++j) top = fmaxf(top, logits[j]);
#pragma unroll
      for (int j = 0; j < STREAMS; ++j) entries[i][j] = exp2_approx(LOG2_E * (logits[j] - top));
    }
  }

  // Divides each row, or each column, by its sum plus `eps`, and then adds `floor`.
  template <bool BY_ROWS>
  __device__ void balance(float eps, float floor = 0.0f) {
#pragma unroll
    for (int i = 0; i < STREAMS; ++i) {
      const auto entry = [&](int j) -> float& { return BY_ROWS ? entries[i][j] : entries[j][i]; };
      float sum = eps;
#pragma unroll
      for (int j = 0; j < STREAMS; ++j) sum += entry(j);
      const float factor = rcp_approx(sum);
#pragma unroll
      for (int j = 0; j < STREAMS; ++j) entry(j) = entry(j) * factor + floor;
    }
  }
};

// By one thread: a shuffle would take longer than the sums that it shares out.
__device__ void write_gates(const Params& p, int token, const float* logits) {
  Square comb(logits + 2 * STREAMS);
  comb.balance<true>(0.0f, p.eps);
  comb.balance<false>(p.eps);
  for (int iteration = 1; iteration < p.iterations; ++iteration) {
    comb.balance<true>(p.eps);
    comb.balance<false>(p.eps);
  }
#pragma unroll
  for (int i = 0; i < STREAMS; ++i) {
    store_word(p.post.row(token) + i, 2.0f * sigmoid(logits[STREAMS + i]));
#pragma unroll
    for (int j = 0; j < STREAMS; ++j) store_word(p.comb.row(token, i) + j, comb.entries[i][j]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    hyper_collapse(const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  const int token = gridDim.x - 1 - blockIdx.x;
  release_next_kernel();
  wait_for_prior_kernel();

  Runs runs[TILES];
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    runs[tile] = Runs::load(p.streams, token, own_start(tile), p.hidden);
  }
  find_logits(p, token, runs, shared);

  using Held = TypeIf<NORMALIZES && is_same<T, float16>, float, T>;  // only its norm need fit T
  Run<Held> x[TILES];
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    Run<float> sums = {};
#pragma unroll
    for (int i = 0; i < STREAMS; ++i) {
      add_multiple(sums, sigmoid(shared.logits[i]) + p.eps, runs[tile].streams[i]);
    }
    x[tile] = from_floats<Held>(sums);
    if (!NORMALIZES) {
      store_run<PIECE>(p.x.row(token), own_start(tile), p.hidden, from_floats<T>(sums));
    }
  }
  if constexpr (NORMALIZES) {
    p.norm.write(p.x.row(token), 0, p.hidden, shared.squares, [&](int tile) { return x[tile]; });
  }
  if (!IS_HEAD && threadIdx.x == 0) write_gates(p, token, shared.logits);
}
