// index_scores.cu for e4m3 queries and keys, on wgmma.
//
// The keys are the rows of the product, and the heads of TOKENS tokens its columns. So a sum over
// heads stays within four lanes, and the tokens share each key that is read. A block is one
// warpgroup, and those along the grid's second axis take turns at tiles of keys. Each warp streams
// its own 16 keys of a tile through STAGES buffers into registers, so the loop has no barrier. An
// SM holds several blocks: while one sums, another multiplies.
//
// Further constants: TOKENS, HEAD_COLUMNS (the heads, up to a multiple of 8), MIN_BLOCKS (per SM).

#include "attention/tiles.cuh"
#include "common/ptx/compare.cuh"
#include "common/ptx/sync.cuh"
#include "common/ptx/tma.cuh"
#include "common/reduce.cuh"
#include "common/warpgroup_mma.cuh"
#include "sparse/head_weights.cuh"
#include "sparse/index_turn.cuh"

constexpr int WARPS = THREADS / WARP_SIZE;
constexpr int STAGES = 4;
constexpr int COLUMNS = TOKENS * HEAD_COLUMNS;
constexpr int STEPS = ceil_div(HEAD_DIM, WGMMA_K_BYTES);
static_assert(THREADS == WARPGROUP_SIZE && HEAD_DIM <= LINE_BYTES);

using Queries = SharedTile<Query, COLUMNS, LINE_BYTES>;
using Products = Accumulator<COLUMNS>;

struct Params {
  Turn turn;
  Rows<const Weight> weights;  // [token, head, 1]
};

struct Stage {
  HeadTile<Cached, FRAGMENT, LINE_BYTES> keys;
  float scales[FRAGMENT];  // NaN for a key whose page is missing
};

struct Shared {
  Queries queries;
  Stage stages[WARPS][STAGES];
  float weights[COLUMNS];
};

// Copies a warp's keys in order. Each lane finds one, reading the table a tile ahead.
class KeyStream {
 public:
  __device__ KeyStream(const Problem& p, const Request& request, int first_key, int count)
      : p(p), request(request), count(count), key(first_key + lane_index() % FRAGMENT) {
    read_table();
  }

  // Always commits one group of copies.
  __device__ void copy_next(Stage& stage) {
    const KeyPlace at = p.place(request, key, entry);
    const bool exists = key < count && at.exists();
    if (lane_index() < FRAGMENT) {
      float& scale = stage.scales[lane_index()];
      if (exists) cp_async<4>(&scale, p.k_scales.row(layer, at.page, at.slot));
      if (!exists) scale = NAN;
    }
    const uint64_t own = exists ? uint64_t(p.k.row(layer, at.page, at.slot)) : 0;
#pragma unroll
    for (int first = 0; first < FRAGMENT; first += WARP_SIZE / LINE_CHUNKS) {
      const int row = first + lane_index() / LINE_CHUNKS;
      const auto* source = reinterpret_cast<const Cached*>(__shfl_sync(FULL_WARP, own, row));
      copy_row<HEAD_DIM, CHUNK_BYTES>(stage.keys, row, source, source != nullptr);
    }
    cp_async_commit();
    key += gridDim.y * WGMMA_M;
    read_table();
  }

 private:
  __device__ void read_table() { entry = key < count ? p.table_entry(request, key) : 0; }

  const Problem& p;
  const Request& request;
  const uint32_t layer = p.layer();
  const int count;
  int key;
  PageNumber entry;
};

// Columns that no head has become zeros, with a weight of 0.
__device__ void copy_queries(const Params& params, int num_tokens) {
  const Problem& p = params.turn.problem;
  Shared& shared = shared_memory<Shared>();
  for (int column = threadIdx.x / LINE_CHUNKS; column < COLUMNS; column += THREADS / LINE_CHUNKS) {
    const int token = params.turn.token() + column / HEAD_COLUMNS, head = column % HEAD_COLUMNS;
    const bool exists = column / HEAD_COLUMNS < num_tokens && head < p.output.group.value;
    copy_row<HEAD_DIM, CHUNK_BYTES>(shared.queries, column, p.q.row(token, token, head), exists);
    if (threadIdx.x % LINE_CHUNKS == 0)
      shared.weights[column] = exists ? head_weight(p, params.weights, token, head) : 0.0f;
  }
  cp_async_commit();
}

// Of the thread's two keys, for one of the block's tokens.
__device__ PerRow sum_heads(Products& products, const float (&weights)[Products::ROW_ENTRIES],
                            int token) {
  constexpr int OWN = Products::ROW_ENTRIES / TOKENS;
  PerRow sums = {};
#pragma unroll
  for (int row = 0; row < 2; ++row) {
#pragma unroll
    for (int i = token * OWN; i < (token + 1) * OWN; ++i)
      sums[row] += weights[i] * max_or_nan(products.in_row(row, i), 0.0f);
    sums[row] = reduce_lanes<ROW_LANES>(sums[row], Sum{});
  }
  return sums;
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    index_scores_sm90(const __grid_constant__ Params params) {
  const Turn& turn = params.turn;
  const Problem& p = turn.problem;
  Shared& shared = shared_memory<Shared>();
  release_next_kernel();
  wait_for_prior_kernel();

  const Request request = turn.candidates().request;
  const Span tokens = turn.led_tokens<TOKENS>(request);
  const int count = tokens.size() > 0 ? p.keys_of_any(request, tokens).size() : 0;
  if (count <= turn.top_k || blockIdx.y * WGMMA_M >= count) return;

  const int warp = threadIdx.x / WARP_SIZE, lane = lane_index();
  copy_queries(params, tokens.size());
  KeyStream stream(p, request, blockIdx.y * WGMMA_M + warp * FRAGMENT, count);
#pragma unroll 1
  for (Stage& stage : shared.stages[warp]) stream.copy_next(stage);
  cp_async_wait<STAGES>();
  fence_async_shared();
  __syncthreads();
  float weights[Products::ROW_ENTRIES];
#pragma unroll
  for (int i = 0; i < Products::ROW_ENTRIES; ++i)
    weights[i] = shared.weights[Products::column(i / 2 * 4 + i % 2)];

  Products products;
  define_sums(products);
  uint32_t step = 0;
  for (int first = blockIdx.y * WGMMA_M; first < count; first += gridDim.y * WGMMA_M) {
    Stage& stage = shared.stages[warp][step++ % STAGES];
    cp_async_wait<STAGES - 1>();
    __syncwarp();
    Fragment keys[STEPS];
#pragma unroll
    for (int i = 0; i < STEPS; ++i)
      keys[i] = read_fragment<Cached>(stage.keys, 0, i * WGMMA_K_BYTES);
    const int row = lane / ROW_LANES + lane % 2 * 8;  // the key whose scores this lane may write
    const float scale = stage.scales[row];
    pin_registers(keys);
    wgmma_fence();
    warpgroup_mma<STEPS, Cached, Query>(products, keys, TileOperand(shared.queries));
    wgmma_commit();
    __syncwarp();
    stream.copy_next(stage);
    wgmma_wait<0>();
    pin_registers(products);

    const int key = first + warp * FRAGMENT + row;
#pragma unroll
    for (int token = 0; token < TOKENS; ++token) {
      const PerRow sums = sum_heads(products, weights, token);
      const float score = fmaxf(scale * (lane % 2 ? sums[1] : sums[0]), -infinity());
      if (lane % ROW_LANES < 2 && token < tokens.size() && key < count)
        store_word(turn.scores.row(blockIdx.x + token) + key, score);
    }
  }
  cp_async_wait<0>();
}
