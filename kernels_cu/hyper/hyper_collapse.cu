// A hyper-connection's gates from the sums of hyper_project.cu, and the next block's input.
//
//   logit = scale (weight . rmsnorm(all streams)) + bias, in three parts: pre, post and comb
//   x     = sum over i of (sigmoid(pre[i]) + eps) streams[i], or if it NORMALIZES, its norm
//   post  = 2 sigmoid(post)
//   comb  = softmax(each row) + eps, whose columns and rows are then made to sum to one in turn
//
// A head has only the first part. A block takes a few tokens: a warp finds the logits of each, and
// a thread balances its comb. The last tokens come first, since L2 may still hold them. With a
// second row in the grid, that row makes post and comb while the first makes x. Memory bounds the
// speed.
//
// Constants: those of token_block.cuh, FEATURES (logits of a token), MIN_BLOCKS (on an SM).

#include "common/activation.cuh"
#include "common/ptx/sync.cuh"
#include "hyper/token_block.cuh"

constexpr bool IS_HEAD = FEATURES == STREAMS;
constexpr int SUMS = FEATURES + 1;

struct Params {
  Rows<const T> streams;       // [token, STREAMS, hidden]
  Rows<const float> partials;  // [token, split, SUMS], dense
  Floats scales;               // of each part
  Floats bias;
  Norm norm;
  Rows<T> x;
  Rows<float> post;  // [token, STREAMS]
  Rows<float> comb;  // [token, STREAMS, STREAMS]
  int hidden;
  int tokens;
  int block_tokens;  // at most WARPS
  int splits;
  int iterations;
  float eps;
};

struct Shared {
  float logits[WARPS][FEATURES];  // of each token; pre has been through its sigmoid
  float squares[2][WARPS];        // tokens take turns
};

// What the norm multiplies a token's streams by, as `norm_factor` finds it. By a warp.
__device__ float factor_of_streams(const Params& p, int token, float squares) {
  const float count = STREAMS * p.hidden, mean = squares / count + p.norm.eps;
  if (is_same<T, float16> || !needs_unit(mean)) return rsqrtf(mean);
  const float unit = unit_for(mean);
  squares = 0.0f;
#pragma unroll 1
  for (int start = lane_index() * RUN; start < p.hidden; start += WARP_SIZE * RUN) {
    for (const Run<T>& run : Runs::load(p.streams, token, start, p.hidden).streams) {
      squares += sum_of_squares(run, unit);
    }
  }
  return unit * rsqrtf(reduce_lanes(squares, Sum()) / count + p.norm.eps * unit * unit);
}

// By a warp.
__device__ void find_logits(const Params& p, int token, float* logits) {
  constexpr int ROUNDS = ceil_div(SUMS, WARP_SIZE), BATCH = 16;
  float sums[ROUNDS] = {}, scales[ROUNDS], biases[ROUNDS];
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    const int feature = min(i * WARP_SIZE + lane_index(), FEATURES);
    const float* partial = p.partials.row(token) + feature;
    scales[i] = p.scales[IS_HEAD ? 0 : min(feature / STREAMS, 2)];
    biases[i] = p.bias[min(feature, FEATURES - 1)];
#pragma unroll 1
    for (int left = p.splits; left > 0; left -= BATCH, partial += BATCH * SUMS) {
#pragma unroll
      for (int n = 0; n < BATCH; ++n)
        sums[i] += n < left ? load_word<float>(partial + n * SUMS) : 0.0f;
    }
  }
  const float squares = __shfl_sync(FULL_WARP, sums[ROUNDS - 1], FEATURES % WARP_SIZE);
  const float factor = factor_of_streams(p, token, squares);
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    const int feature = i * WARP_SIZE + lane_index();
    const float logit = sums[i] * factor * scales[i] + biases[i];
    if (feature < FEATURES) logits[feature] = feature < STREAMS ? sigmoid(logit) + p.eps : logit;
  }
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

struct Token {
  Runs tiles[TILES];

  __device__ void load(const Params& p, int token, bool exists = true) {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      tiles[tile] = Runs::load(p.streams, token, own_start(tile), exists ? p.hidden : 0);
    }
  }

  __device__ Run<float> collapsed(int tile, const float* pre) const {
    Run<float> sums = {};
#pragma unroll
    for (int i = 0; i < STREAMS; ++i) add_multiple(sums, pre[i], tiles[tile].streams[i]);
    return sums;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    hyper_collapse(const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  const int first = (gridDim.x - 1 - blockIdx.x) * p.block_tokens;
  const int count = min(p.block_tokens, p.tokens - first);
  const int warp = __shfl_sync(FULL_WARP, threadIdx.x / WARP_SIZE, 0);
  const bool makes_x = blockIdx.y == 0, makes_gates = !IS_HEAD && blockIdx.y == gridDim.y - 1;
  release_next_kernel();
  wait_for_prior_kernel();

  Token token;
  token.load(p, first, makes_x);
  if (warp < count) find_logits(p, first + warp, shared.logits[warp]);
  __syncthreads();

  for (int i = 0; makes_x && i < count; ++i) {
    using Held = TypeIf<NORMALIZES && is_same<T, float16>, float, T>;  // only its norm need fit T
    Run<Held> x[TILES];
    T* out = p.x.row(first + i);
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      const Run<float> sums = token.collapsed(tile, shared.logits[i]);
      x[tile] = from_floats<Held>(sums);
      if (!NORMALIZES) store_run<PIECE>(out, own_start(tile), p.hidden, from_floats<T>(sums));
    }
    token.load(p, first + i + 1, i + 1 < count);
    if constexpr (NORMALIZES) {
      p.norm.write(out, 0, p.hidden, shared.squares[i % 2], [&](int tile) { return x[tile]; });
    }
  }
  if (makes_gates && threadIdx.x < count) {
    write_gates(p, first + threadIdx.x, shared.logits[threadIdx.x]);
  }
}
