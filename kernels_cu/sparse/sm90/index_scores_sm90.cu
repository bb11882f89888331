// index_scores.cu for e4m3 queries and keys, on wgmma.
//
// The keys are the rows of the product, and the heads of TOKENS tokens its columns. So a sum over
// heads stays within four lanes, and the tokens share each key that is read. A block is one
// warpgroup, and those along the grid's second axis take turns at tiles of keys. Each warp streams
// its own 16 keys of a tile through STAGES buffers into registers, so the loop has no barrier. An
// SM holds several blocks: while one sums, another multiplies.
//
// Further constants: SLICES (products for each tile of keys), SLICE_TOKENS, HEAD_COLUMNS (the
// heads, up to a multiple of 8), STAGES, MIN_BLOCKS (per SM).

#include "attention/tiles.cuh"
#include "common/ptx/compare.cuh"
#include "common/ptx/sync.cuh"
#include "common/ptx/tma.cuh"
#include "common/reduce.cuh"
#include "common/warpgroup_mma.cuh"
#include "sparse/head_weights.cuh"
#include "sparse/index_turn.cuh"

constexpr int WARPS = THREADS / WARP_SIZE;
constexpr int TOKENS = SLICES * SLICE_TOKENS;
constexpr int SLICE_COLUMNS = SLICE_TOKENS * HEAD_COLUMNS, COLUMNS = SLICES * SLICE_COLUMNS;
constexpr int STEPS = ceil_div(HEAD_DIM, WGMMA_K_BYTES);
static_assert(THREADS == WARPGROUP_SIZE && HEAD_DIM <= LINE_BYTES);

using Queries = SharedTile<Query, COLUMNS, LINE_BYTES>;
using Products = Accumulator<SLICE_COLUMNS>;

struct Params {
  Turn turn;
  Rows<const Weight> weights;  // [token, head, 1]
};

struct Stage {
  HeadTile<Cached, FRAGMENT, LINE_BYTES> keys;
  float scales[FRAGMENT];             // NaN for a key whose page is missing
  PageNumber next_entries[FRAGMENT];  // of the table, for the keys that the stage gets next
};

struct Shared {
  Queries queries;
  Stage stages[WARPS][STAGES];
  float weights[COLUMNS];
};

// Copies a warp's keys in order. Each lane finds one.
//
// The table's entries come with the copies, a lap ahead. A plain read would return only after the
// copies before it, and so leave just one stage on its way.
class KeyStream {
 public:
  __device__ KeyStream(const Problem& p, const Request& request, int first_key, int count)
      : p(p), request(request), count(count), key(first_key + lane_index() % FRAGMENT) {}

  __device__ void fill(Stage (&stages)[STAGES]) {
    PageNumber entries[STAGES];
#pragma unroll
    for (int i = 0; i < STAGES; ++i)
      entries[i] = key_after(i) < count ? p.table_entry(request, key_after(i)) : 0;
#pragma unroll
    for (int i = 0; i < STAGES; ++i) copy_next(stages[i], entries[i]);
  }

  // Always commits one group of copies.
  __device__ void copy_next(Stage& stage, PageNumber entry) {
    const KeyPlace at = p.place(request, key, entry);
    const bool exists = key < count && at.exists();
    if (lane_index() < FRAGMENT) {
      float& scale = stage.scales[lane_index()];
      if (exists) cp_async<4>(&scale, p.k_scales.row(layer, at.page, at.slot));
      if (!exists) scale = NAN;
      const int later = key_after(STAGES);
      cp_async<sizeof(PageNumber)>(&stage.next_entries[lane_index()],
                                   p.table_address(request, later), later < count);
    }
    const uint64_t own = exists ? uint64_t(p.k.row(layer, at.page, at.slot)) : 0;
#pragma unroll
    for (int first = 0; first < FRAGMENT; first += WARP_SIZE / LINE_CHUNKS) {
      const int row = first + lane_index() / LINE_CHUNKS;
      const auto* source = reinterpret_cast<const Cached*>(__shfl_sync(FULL_WARP, own, row));
      copy_row<HEAD_DIM, CHUNK_BYTES>(stage.keys, row, source, source != nullptr);
    }
    cp_async_commit();
    key = key_after(1);
  }

 private:
  __device__ int key_after(int tiles) const { return key + tiles * gridDim.y * WGMMA_M; }

  const Problem& p;
  const Request& request;
  const uint32_t layer = p.layer();
  const int count;
  int key;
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

// Of the thread's two keys and columns, for one of a slice's tokens.
__device__ PerRow sum_heads(Products& products, const float (&weights)[Products::ROW_ENTRIES],
                            int token) {
  constexpr int OWN = Products::ROW_ENTRIES / SLICE_TOKENS;
  PerRow sums = {};
#pragma unroll
  for (int i = 0; i < 2 * OWN; ++i) {
    const int row = i % 2, entry = token * OWN + i / 2;
    sums[row] += weights[entry] * max_or_nan(products.in_row(row, entry), 0.0f);
  }
  return sums;
}

// Lanes `distance` apart total two sums between them: the lower lane `first`, the other `second`.
__device__ float total_one(float first, float second, int distance) {
  const bool is_upper = lane_index() & distance;
  const float other = __shfl_xor_sync(FULL_WARP, is_upper ? first : second, distance);
  return (is_upper ? second : first) + other;
}

// A slice is multiplied while the one before is summed. Gives half of each token's sum, for the key
// of the lane's parity.
template <typename Meanwhile>
__device__ void score_tile(float (&halves)[TOKENS], const Fragment (&keys)[STEPS],
                           const float (&weights)[SLICES][Products::ROW_ENTRIES],
                           Meanwhile meanwhile) {
  Products products[2];
  const auto start = [&](int slice) {
    const TileOperand queries(shared_memory<Shared>().queries, slice * SLICE_COLUMNS);
    define_sums(products[slice % 2]);
    wgmma_fence();
    warpgroup_mma<STEPS, Cached, Query>(products[slice % 2], keys, queries);
    wgmma_commit();
  };
  start(0);
  if (SLICES > 1) start(1);
  meanwhile();
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    if (slice + 1 < SLICES) wgmma_wait<1>();
    if (slice + 1 == SLICES) wgmma_wait<0>();
    pin_registers(products[slice % 2]);
#pragma unroll
    for (int token = 0; token < SLICE_TOKENS; ++token) {
      const PerRow sums = sum_heads(products[slice % 2], weights[slice], token);
      halves[slice * SLICE_TOKENS + token] = total_one(sums[0], sums[1], 1);
    }
    if (slice + 2 < SLICES) start(slice + 2);
  }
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
  stream.fill(shared.stages[warp]);
  cp_async_wait<STAGES>();
  fence_async_shared();
  __syncthreads();
  float weights[SLICES][Products::ROW_ENTRIES];
#pragma unroll
  for (int i = 0; i < SLICES * Products::ROW_ENTRIES; ++i) {
    weights[i / Products::ROW_ENTRIES][i % Products::ROW_ENTRIES] =
        shared.weights[Products::column(i / 2 * 4 + i % 2)];
  }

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
    const PageNumber entry = stage.next_entries[lane % FRAGMENT];
    pin_registers(keys);
    float halves[TOKENS];
    score_tile(halves, keys, weights, [&] {
      __syncwarp();
      stream.copy_next(stage, entry);
    });

    const int key = first + warp * FRAGMENT + row;
#pragma unroll
    for (int pair = 0; pair < TOKENS; pair += 2) {
      const float sum = total_one(halves[pair], halves[min(pair + 1, TOKENS - 1)], 2);
      const int token = pair + lane % ROW_LANES / 2;
      if (token < tokens.size() && key < count)
        store_word(turn.scores.row(blockIdx.x + token) + key, fmaxf(scale * sum, -infinity()));
    }
  }
  cp_async_wait<0>();
}
