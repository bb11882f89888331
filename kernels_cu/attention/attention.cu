// out = softmax(scores(q k^T)) v on mma.sync, for every layout and feature of problem.cuh.
//
// A block takes one piece at a time: a tile of query rows of one KV head, with a run of key tiles
// that stream through STAGES buffers. Its warps divide the work three ways:
//   QUERY_WARPS  take 16 rows each. Prefill has several, and tensor cores bound it.
//   KEY_WARPS    take WARP_KEYS keys of each tile, and merge at the end. Decode has several, and
//                memory bounds it.
//   VALUE_WARPS  take some of v's columns each, where all would not fit a warp's registers.
//
// Further constants: SPLITS_KEYS (blocks take equal shares rather than whole tiles), MIN_BLOCKS
// (per SM), Q_VECTOR and KV_VECTOR (elements per load).

#include "attention/schedule.cuh"
#include "attention/softmax.cuh"
#include "attention/tiles.cuh"
#include "common/ptx/sync.cuh"

constexpr int TILE_ROWS = QUERY_WARPS * FRAGMENT;
constexpr int TILE_KEYS = KEY_WARPS * WARP_KEYS;
constexpr int KEY_COLUMNS = ceil_div(HEAD_DIM, FRAGMENT) * FRAGMENT;
constexpr int WARP_COLUMNS = ceil_div(VALUE_DIM, VALUE_WARPS* FRAGMENT) * FRAGMENT;
constexpr int VALUE_COLUMNS = VALUE_WARPS * WARP_COLUMNS;
constexpr bool WIDENS = sizeof(Cached) == 1;
static_assert(THREADS == QUERY_WARPS * KEY_WARPS * VALUE_WARPS * WARP_SIZE);

// Weights are multiplied by their value's scale before they are rounded to T. Near the greatest
// code, this boost keeps the products clear of float16's subnormals.
constexpr float WEIGHT_BOOST = !HAS_KEY_SCALES ? 1 : is_same<Cached, float8_e5m2> ? 4096 : 64;

struct Params {
  Problem problem;
  Splits splits;
};

struct Stage {
  SharedTile<Cached, TILE_KEYS, KEY_COLUMNS> k;
  SharedTile<Cached, TILE_KEYS, VALUE_COLUMNS> v;
};

struct Inputs {
  SharedTile<T, TILE_ROWS, KEY_COLUMNS> q;
  Stage stages[STAGES];
  float k_scales[STAGES][HAS_KEY_SCALES ? TILE_KEYS : 1];
  float v_scales[STAGES][HAS_KEY_SCALES ? TILE_KEYS : 1];
};

struct Results {
  alignas(16) float values[KEY_WARPS][TILE_ROWS][VALUE_COLUMNS + 8];  // padded against conflicts
  float lses[KEY_WARPS][TILE_ROWS];
};

struct Shared {
  union {
    Inputs inputs;
    Results results;
  };
  ShareSearch search;
};

// Where this warp's part of a tile begins.
struct WarpPlace {
  uint32_t warp = threadIdx.x / WARP_SIZE;
  uint32_t row = warp % QUERY_WARPS * FRAGMENT;
  uint32_t key_warp = warp / QUERY_WARPS % KEY_WARPS;
  uint32_t key = key_warp * WARP_KEYS;
  uint32_t column = warp / (QUERY_WARPS * KEY_WARPS) % VALUE_WARPS * WARP_COLUMNS;

  __device__ int thread_row(int i) const { return row + threadIdx.x % WARP_SIZE / 4 + 8 * i; }
};

// Copies a piece's key tiles in order. The table is read one tile ahead of the copies.
class KeyLoader {
 public:
  __device__ KeyLoader(const Problem& p, const Piece& piece, int kv_head)
      : p(p), request(piece.request), layer(p.layer()), kv_head(kv_head) {
    first_key = piece.key_tiles.begin * TILE_KEYS;
    keys = p.keys_of_any(request, p.tokens_of(piece.tile));
    keys.end = min(keys.end, piece.key_tiles.end * TILE_KEYS);
    read_table();
  }

  // Always commits one group of copies, an empty one past the end.
  __device__ void copy_next(Inputs& inputs, int stage) {
    if (first_key < keys.end) {
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) copy_key(inputs, stage, row(pass), entries[pass]);
      first_key += TILE_KEYS;
      read_table();
    }
    cp_async_commit();
  }

 private:
  static constexpr int PASS_KEYS = THREADS / LINE_CHUNKS;
  static constexpr int PASSES = TILE_KEYS / PASS_KEYS;
  static_assert(TILE_KEYS % PASS_KEYS == 0);

  __device__ static int row(int pass) { return pass * PASS_KEYS + threadIdx.x / LINE_CHUNKS; }

  __device__ void read_table() {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int key = first_key + row(pass);
      entries[pass] = keys.has(key) ? p.table_entry(request, key) : 0;
    }
  }

  __device__ void copy_key(Inputs& inputs, int stage, int row, int entry) const {
    const bool is_wanted = keys.has(first_key + row);
    const KeyPlace at = p.place(request, first_key + row, entry);
    const auto source = [&](const auto& array) {
      return array.row(layer, at.page, at.slot, kv_head);
    };
    inputs.stages[stage].k.copy_row<HEAD_DIM, KV_VECTOR>(row, source(p.k), is_wanted);
    inputs.stages[stage].v.copy_row<VALUE_DIM, KV_VECTOR>(row, source(p.v), is_wanted);
    if (HAS_KEY_SCALES && threadIdx.x % LINE_CHUNKS == 0) {
      cp_async<4>(&inputs.k_scales[stage][row], source(p.k_scales), is_wanted);
      cp_async<4>(&inputs.v_scales[stage][row], source(p.v_scales), is_wanted);
    }
  }

  const Problem& p;
  const Request& request;
  const uint32_t layer;
  const uint32_t kv_head;
  Span keys;
  int first_key;
  int entries[PASSES];
};

// Starts copying the tile's queries. They join the next group of copies.
__device__ void copy_queries(Inputs& inputs, const Problem& p, const QueryTile& tile, int kv_head) {
  for (int row = threadIdx.x / LINE_CHUNKS; row < TILE_ROWS; row += THREADS / LINE_CHUNKS) {
    const Query* source = p.output.place(tile, kv_head, row).in(p.q);
    if constexpr (WIDENS) {
      inputs.q.copy_row_as_widened<HEAD_DIM, Q_VECTOR>(row, source, row < tile.num_rows);
    } else {
      inputs.q.copy_row<HEAD_DIM, Q_VECTOR>(row, reinterpret_cast<const T*>(source),
                                            row < tile.num_rows);
    }
  }
}

using Scores = float[WARP_KEYS / 8][4];
using Values = float[WARP_COLUMNS / 8][4];

__device__ void multiply_keys(Scores& scores, Inputs& inputs, int stage, WarpPlace warp) {
#pragma unroll
  for (int column = 0; column < KEY_COLUMNS; column += FRAGMENT) {
    uint32_t q[4], k[4];
    inputs.q.read<false>(q, warp.row, column);
#pragma unroll
    for (int key = 0; key < WARP_KEYS; key += FRAGMENT) {
      inputs.stages[stage].k.read<false>(k, warp.key + key, column);
      mma_m16n8k16<T>(scores[key / 8], q, k[0], k[2]);
      mma_m16n8k16<T>(scores[key / 8 + 1], q, k[1], k[3]);
    }
  }
}

__device__ void add_weighted_values(Values& values, const Scores& weights, Stage& stage,
                                    WarpPlace warp) {
#pragma unroll
  for (int key = 0; key < WARP_KEYS; key += FRAGMENT) {
    uint32_t packed[4], v[4];
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const float* pair = weights[key / 8 + m / 2] + m % 2 * 2;
      packed[m] = pack_pair<T>(pair[0], pair[1]);
    }
#pragma unroll
    for (int column = 0; column < WARP_COLUMNS; column += FRAGMENT) {
      stage.v.read<true>(v, warp.key + key, warp.column + column);
      mma_m16n8k16<T>(values[column / 8], packed, v[0], v[1]);
      mma_m16n8k16<T>(values[column / 8 + 1], packed, v[2], v[3]);
    }
  }
}

__device__ void scale_keys(Scores& scores, const float* scales, float boost) {
#pragma unroll
  for (int block = 0; block < WARP_KEYS / 8; ++block) {
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[block][i] *= scales[key_in_tile(block, i)] * boost;
  }
}

__device__ void stage_results(Results& results, const Values& values, PerRow lse, int num_rows,
                              WarpPlace warp) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = warp.thread_row(i);
    if (row >= num_rows) break;
    float* columns = results.values[warp.key_warp][row] + warp.column;
#pragma unroll
    for (int block = 0; block < WARP_COLUMNS / 8; ++block) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int widened = block / 2 * FRAGMENT + 2 * key_in_tile(0, j) + block % 2;
        columns[WIDENS ? widened : key_in_tile(block, j)] = values[block][2 * i + j];
      }
    }
    if (warp.column == 0 && threadIdx.x % ROW_LANES == 0) results.lses[warp.key_warp][row] = lse[i];
  }
}

// Merges the key warps' results, and writes them out in whole rows.
__device__ void write_results(const Results& results, const Params& p, const Piece& piece,
                              int kv_head) {
  constexpr int COLUMNS = 4, ROW_THREADS = VALUE_DIM / COLUMNS;
  for (int i = threadIdx.x; i < piece.tile.num_rows * ROW_THREADS; i += THREADS) {
    const int row = i / ROW_THREADS, column = i % ROW_THREADS * COLUMNS;
    State<COLUMNS> parts[KEY_WARPS];
#pragma unroll
    for (int part = 0; part < KEY_WARPS; ++part) {
      parts[part] = {load<COLUMNS>(&results.values[part][row][column]), results.lses[part][row]};
    }
    const State<COLUMNS> state = KEY_WARPS == 1 ? parts[0] : merge(parts);
    if (piece.slot == NOT_SPLIT) {
      p.problem.output.write(p.problem.output.place(piece.tile, kv_head, row), column, state);
    } else {
      p.splits.write(piece.slot, kv_head, row, column, state);
    }
  }
}

__device__ __forceinline__ void attend(const Params& params, const Piece& piece, int kv_head) {
  const Problem& p = params.problem;
  Shared& shared = shared_memory<Shared>();
  Inputs& inputs = shared.inputs;
  const WarpPlace warp;

  KeyLoader loader(p, piece, kv_head);
  copy_queries(inputs, p, piece.tile, kv_head);
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) loader.copy_next(inputs, stage);

  const QueryRow rows[2] = {query_row(p, piece.request, piece.tile, kv_head, warp.thread_row(0)),
                            query_row(p, piece.request, piece.tile, kv_head, warp.thread_row(1))};
  const Span tokens = p.tokens_of(piece.tile);
  const Span seen_by_any = p.keys_of_any(piece.request, tokens);
  const Span seen_by_all = p.keys_of_all(piece.request, tokens);
  const float value_scale = head_scale(p.v_scales, p.layer(), kv_head) / WEIGHT_BOOST;
  Softmax softmax;
  if (piece.is_first && warp.key_warp == 0) softmax.start_with_sinks(p, rows);
  Values values = {};

  for (uint32_t step = 0; step < piece.key_tiles.size(); ++step) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();  // this stage has arrived, and all warps are done with the one before
    loader.copy_next(inputs, (step + STAGES - 1) % STAGES);
    const int stage = step % STAGES;
    const int first_key = (piece.key_tiles.begin + step) * TILE_KEYS + warp.key;
    const Span keys = {first_key, first_key + WARP_KEYS};
    if (warp.row >= piece.tile.num_rows || (keys & seen_by_any).size() == 0) continue;

    Scores scores = {};
    multiply_keys(scores, inputs, stage, warp);
    if (HAS_KEY_SCALES) scale_keys(scores, inputs.k_scales[stage] + warp.key, 1.0f);
    modify_scores(scores, p, piece.request, rows, first_key);
    if (!seen_by_all.covers(keys)) mask_outside_window(scores, rows, first_key);
    scale_rows(values, softmax.weigh(scores, rows));
    if (HAS_KEY_SCALES) scale_keys(scores, inputs.v_scales[stage] + warp.key, WEIGHT_BOOST);
    add_weighted_values(values, scores, inputs.stages[stage], warp);
  }

  const PerRow lse = softmax.finish(values, value_scale);
  cp_async_wait<0>();
  __syncthreads();  // the results take the inputs' place
  stage_results(shared.results, values, lse, piece.tile.num_rows, warp);
  __syncthreads();
  write_results(shared.results, params, piece, kv_head);
  __syncthreads();  // and the next piece's inputs take theirs
}

// Neighbouring blocks take the same keys of different heads, and so read the same pages together.
extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    attention(const __grid_constant__ Params params) {
  const Problem& p = params.problem;
  const int kv_head = blockIdx.x % p.num_kv_heads;
  const int worker = blockIdx.x / p.num_kv_heads, num_workers = gridDim.x / p.num_kv_heads;
  const auto visit = [&](const Piece& piece) { attend(params, piece, kv_head); };
  release_next_kernel();
  wait_for_prior_kernel();

  if constexpr (SPLITS_KEYS) {
    ShareSearch& search = shared_memory<Shared>().search;
    const Share share = find_share<TILE_ROWS, TILE_KEYS>(p, worker, num_workers, search);
    const SplitTile record = visit_share<TILE_ROWS, TILE_KEYS>(p, worker, share, visit);
    if (kv_head == 0 && threadIdx.x == 0) params.splits.records[worker] = record;
  } else {
    visit_whole_tile<TILE_ROWS, TILE_KEYS>(p, num_workers - 1 - worker, visit);
  }
}
