// FlashAttention on mma.sync: softmax(scores(q k^T)) v, for all the features of problem.cuh.
//
// A block takes one piece at a time: a tile of query rows of one KV head, with a run of key tiles
// that stream through STAGES buffers. Its warps divide the work three ways:
//   QUERY_WARPS  take 16 rows each. Prefill has several, and tensor cores bound it.
//   KEY_WARPS    take WARP_KEYS keys of each tile, and merge at the end. Decode has several, and
//                memory bounds it.
//   VALUE_WARPS  take some of v's columns each, where all would not fit a warp's registers.
//
// Further constants: Q_VECTOR and KV_VECTOR (elements per load).
#pragma once

#include "attention/channels.cuh"
#include "attention/holes.cuh"
#include "attention/queries.cuh"
#include "attention/rotation.cuh"
#include "attention/schedule.cuh"
#include "attention/softmax.cuh"
#include "attention/tiles.cuh"

constexpr int TILE_ROWS = QUERY_WARPS * FRAGMENT;
constexpr int TILE_KEYS = KEY_WARPS * WARP_KEYS;
constexpr int COLUMN_STEP = FRAGMENT * PACKING<Cached>;
constexpr int KEY_COLUMNS = HAS_ROPE ? 2 * PAIRS : ceil_div(HEAD_DIM, COLUMN_STEP) * COLUMN_STEP;
constexpr int WARP_COLUMNS = ceil_div(ceil_div(VALUE_DIM, COLUMN_STEP), VALUE_WARPS) * COLUMN_STEP;
constexpr int VALUE_COLUMNS = VALUE_WARPS * WARP_COLUMNS;
constexpr int COPIED_KEYS = TILE_KEYS / (THREADS / WARP_SIZE);  // of a tile, by each warp
constexpr bool WIDENS = sizeof(Cached) == 1;
static_assert(THREADS == QUERY_WARPS * KEY_WARPS * VALUE_WARPS * WARP_SIZE);

// A decode's keys are read once. Evicting them first is 1% faster on an H100, though up to 14%
// slower where many requests share most of their pages.
constexpr bool IS_DECODE = KEY_WARPS > 1;

// What the two products multiply. Codes widen to float16 in the fewest instructions.
using Key = TypeIf<WIDENS, float16, T>;
using Weight = TypeIf<WIDENS && !SCALES_EACH_VALUE, float16, T>;
constexpr bool CONVERTS_QUERIES = !is_same<Key, T> || K_BY_CHANNEL;

struct Stage {
  HeadTile<Cached, TILE_KEYS, KEY_COLUMNS> k;
  HeadTile<Cached, TILE_KEYS, VALUE_COLUMNS> v;
};

// ops/attention/portable.py has a bound on its size.
struct Inputs {
  HeadTile<T, TILE_ROWS, KEY_COLUMNS> q;
  HeadTile<T, HAS_LATENT ? TILE_ROWS : 1, HAS_LATENT ? VALUE_COLUMNS : FRAGMENT> latent_q;
  Stage stages[STAGES];
  float k_scales[STAGES][HAS_KEY_SCALES ? TILE_KEYS : 1];
  float v_scales[STAGES][HAS_KEY_SCALES ? TILE_KEYS : 1];
  Holes<WARP_KEYS, COPIED_KEYS> holes[STAGES][KEY_WARPS];
  float q_units[CONVERTS_QUERIES ? TILE_ROWS : 1];
  Rotation rotation;
  ChannelTable<K_BY_CHANNEL ? KEY_COLUMNS : 1> k_channels;
  ChannelTable<V_BY_CHANNEL ? VALUE_COLUMNS : 1> v_channels;
};

struct Results {
  alignas(16) float values[KEY_WARPS][TILE_ROWS][VALUE_COLUMNS + 8];  // padded against conflicts
  Mass masses[KEY_WARPS][TILE_ROWS];
};

union Buffers {
  Inputs inputs;
  Results results;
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

// The keys that a piece may read.
__device__ Span keys_of(const Problem& p, const Piece& piece) {
  const Span in_tiles = {piece.key_tiles.begin * TILE_KEYS, piece.key_tiles.end * TILE_KEYS};
  return p.keys_of_any(piece.request, p.tokens_of(piece.tile)) & in_tiles;
}

// Copies a piece's key tiles in order. Each lane finds one key, reading the table a tile ahead,
// and hands its addresses to the lanes that copy it.
class KeyLoader {
 public:
  __device__ KeyLoader(const Problem& p, const Piece& piece, uint32_t kv_head)
      : p(p), request(piece.request), layer(p.layer()), kv_head(kv_head), keys(keys_of(p, piece)) {
    first_key = piece.key_tiles.begin * TILE_KEYS;
    read_table();
  }

  // Always commits one group of copies, an empty one past the end.
  __device__ void copy_next(Inputs& inputs, int stage) {
    if (first_key < keys.end) {
      copy_tile(inputs, stage);
      first_key += TILE_KEYS;
      read_table();
    }
    cp_async_commit();
  }

 private:
  static constexpr int PASS_ROWS = WARP_SIZE / LINE_CHUNKS;
  static_assert(COPIED_KEYS <= WARP_SIZE && COPIED_KEYS % PASS_ROWS == 0);

  __device__ static uint32_t row_of(uint32_t lane) {
    return threadIdx.x / WARP_SIZE * COPIED_KEYS + lane % COPIED_KEYS;
  }

  __device__ void read_table() {
    const int key = first_key + row_of(threadIdx.x);
    entry = keys.has(key) ? p.table_entry(request, key) : 0;
  }

  __device__ void copy_tile(Inputs& inputs, int stage) const {
    const int own_row = row_of(threadIdx.x), key = first_key + own_row;
    const KeyPlace at = p.place(request, key, entry);
    const auto source = [&](auto& array) { return array.row(layer, at.page, at.slot, kv_head); };
    const bool is_read = keys.has(key) && at.exists();
    if (IS_PAGED) note_holes(inputs, stage, keys.has(key) && !at.exists());
    if (HAS_KEY_SCALES && lane_index() < COPIED_KEYS) {
      cp_async<4>(&inputs.k_scales[stage][own_row], source(p.k_scales), is_read);
      cp_async<4>(&inputs.v_scales[stage][own_row], source(p.v_scales), is_read);
    }
    const uint32_t lanes_read = __ballot_sync(FULL_WARP, is_read) >> lane_index() / LINE_CHUNKS;
    auto& [k_tile, v_tile] = inputs.stages[stage];
    const Cached *k = source(p.k), *v = source(p.v);
#pragma unroll
    for (int first = 0; first < COPIED_KEYS; first += PASS_ROWS) {
      const uint32_t finder = first + threadIdx.x % WARP_SIZE / LINE_CHUNKS, row = row_of(finder);
      const bool is_wanted = lanes_read & 1u << first;
      copy_row<HEAD_DIM, KV_VECTOR, IS_DECODE, HEAD_PARTS>(k_tile, row, from_lane(k, finder),
                                                           is_wanted);
      copy_row<VALUE_DIM, KV_VECTOR, IS_DECODE>(v_tile, row, from_lane(v, finder), is_wanted);
    }
  }

  __device__ static void note_holes(Inputs& inputs, int stage, bool is_hole) {
    constexpr uint32_t WORDS = WARP_KEYS / COPIED_KEYS;
    const uint32_t warp = threadIdx.x / WARP_SIZE, holes = __ballot_sync(FULL_WARP, is_hole);
    if (lane_index() == 0) inputs.holes[stage][warp / WORDS].words[warp % WORDS] = holes;
  }

  __device__ static const Cached* from_lane(const Cached* address, int lane) {
    return reinterpret_cast<const Cached*>(__shfl_sync(FULL_WARP, uint64_t(address), lane));
  }

  const Problem& p;
  const Request& request;
  const uint32_t layer;
  const uint32_t kv_head;
  const Span keys;
  int first_key;
  PageNumber entry;
};

// Starts copying a tile's queries. They join the next group of copies.
template <int WIDTH, int PARTS = 1, typename Tile>
__device__ void copy_queries(Tile& to, const Rows<const Query>& queries, const Problem& p,
                             const QueryTile& tile, int kv_head) {
  for (int row = threadIdx.x / LINE_CHUNKS; row < TILE_ROWS; row += THREADS / LINE_CHUNKS) {
    const Query* source = p.output.place(tile, kv_head, row).in(queries);
    if constexpr (WIDENS) {
      copy_row_as_widened<WIDTH, Q_VECTOR, PARTS>(to, row, source, row < tile.num_rows);
    } else {
      copy_row<WIDTH, Q_VECTOR, false, PARTS>(to, row, reinterpret_cast<const T*>(source),
                                              row < tile.num_rows);
    }
  }
}

using Scores = Accumulator<WARP_KEYS>;
using Values = Accumulator<WARP_COLUMNS + 8 * V_BY_CHANNEL>;  // there, the weights' sums come last

// By the whole block, which must synchronise before it uses the queries or their units.
__device__ void convert_queries(Inputs& inputs) {
#pragma unroll 1
  for (int row = threadIdx.x / LINE_CHUNKS; row < TILE_ROWS; row += THREADS / LINE_CHUNKS) {
    QueryConversion<KEY_COLUMNS> q(inputs.q, row, inputs.k_channels.scales);
    float unit = query_unit(q.largest());
    if constexpr (HAS_LATENT) {
      QueryConversion<VALUE_COLUMNS> latent(inputs.latent_q, row, inputs.v_channels.scales);
      unit = fmaxf(unit, query_unit(latent.largest()));
      latent.write(inputs.latent_q, row, unit);
    }
    q.write(inputs.q, row, unit);
    if (threadIdx.x % LINE_CHUNKS == 0) inputs.q_units[row] = unit;
  }
}

template <int COLUMNS, typename Queries, typename Keys>
__device__ void multiply_keys(Scores& scores, Queries& queries, Keys& keys, WarpPlace warp) {
#pragma unroll
  for (int column = 0; column < COLUMNS; column += FRAGMENT) {
    const Fragment q = read_fragment<Key>(queries, warp.row, column);
#pragma unroll
    for (int key = 0; key < WARP_KEYS; key += FRAGMENT) {
      mma<Key>(scores.part(key / FRAGMENT), q, read_fragment<Key>(keys, warp.key + key, column));
    }
  }
}

// `multiply_keys` for keys that are stored unrotated, of which the warp's first is `first_key`.
__device__ void multiply_turned_keys(Scores& scores, Inputs& inputs, int stage, WarpPlace warp,
                                     int first_key) {
#pragma unroll 1
  for (int index = 0; index < PAIRS / FRAGMENT; ++index) {
    const int columns[2] = {Rotation::fragment_column(index, 0),
                            Rotation::fragment_column(index, 1)};
    Fragment q[2], k[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) q[i] = read_fragment<Key>(inputs.q, warp.row, columns[i]);
#pragma unroll
    for (int key = 0; key < WARP_KEYS; key += FRAGMENT) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        k[i] = read_fragment<Key>(inputs.stages[stage].k, warp.key + key, columns[i]);
      inputs.rotation.turn_keys<Key>(k, index, first_key + key);
#pragma unroll
      for (int i = 0; i < 2; ++i) mma<Key>(scores.part(key / FRAGMENT), q[i], k[i]);
    }
  }
  constexpr float RESTORE = 1 / (ROTATED_SCALE * ROTATED_SCALE);
  scores.scale_rows({RESTORE, RESTORE});
}

__device__ void add_weighted_values(Values& values, const Scores& weights, Stage& stage,
                                    WarpPlace warp) {
#pragma unroll
  for (int key = 0; key < WARP_KEYS; key += FRAGMENT) {
    const Fragment packed = weights.rounded<Weight>(key / FRAGMENT);
#pragma unroll
    for (int column = 0; column < WARP_COLUMNS; column += FRAGMENT) {
      RightFragment v;
      v.pairs = read_fragment<Weight, true>(stage.v, warp.key + key, warp.column + column);
      mma<Weight>(values.part(column / FRAGMENT), packed, v);
    }
    if constexpr (V_BY_CHANNEL) {
      constexpr uint32_t ONES = codes::powers_of_two<Weight>(0);
      mma<Weight>(values.part<8>(WARP_COLUMNS / 8), packed, ONES, ONES);
    }
  }
}

__device__ void stage_results(Results& results, const Values& values, const Mass (&masses)[2],
                              int num_rows, WarpPlace warp) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = warp.thread_row(i);
    if (row >= num_rows) break;
    float* columns = results.values[warp.key_warp][row] + warp.column;
#pragma unroll
    for (int e = 0; e < WARP_COLUMNS / 2; ++e) {
      const int channel = WIDENS ? channel_of(e / 4, values.column(e % 2)) : values.column(e);
      if (e / 2 % 2 == i) columns[channel] = values[e];
    }
    if (warp.column == 0 && threadIdx.x % ROW_LANES == 0)
      results.masses[warp.key_warp][row] = masses[i];
  }
}

// Calls visit(row, column) for each run of RESULT_COLUMNS in so many rows, one to a thread.
template <typename Visit>
__device__ void for_each_run(uint32_t num_rows, Visit visit) {
  constexpr uint32_t ROW_THREADS = PART_COLUMNS / RESULT_COLUMNS;
  for (uint32_t i = threadIdx.x; i < num_rows * ROW_THREADS; i += THREADS) {
    visit(i / ROW_THREADS, i % ROW_THREADS * RESULT_COLUMNS);
  }
}

__device__ State<RESULT_COLUMNS> merge_key_warps(const Results& results, int row, int column) {
  State<RESULT_COLUMNS> parts[KEY_WARPS];
#pragma unroll
  for (int i = 0; i < KEY_WARPS; ++i) {
    parts[i] = {load<RESULT_COLUMNS>(&results.values[i][row][column]), results.masses[i][row]};
  }
  return KEY_WARPS == 1 ? parts[0] : merge(parts);
}

// Among the threads that share keys. Where all warps divide the keys, each copies just its own.
__device__ void sync_stage() {
  if constexpr (QUERY_WARPS == 1 && VALUE_WARPS == 1) {
    __syncwarp();
  } else {
    __syncthreads();
  }
}

// Waits for the queries, and turns and scales them if need be. Gives what each score starts from.
__device__ __forceinline__ PerRow prepare_queries(Inputs& inputs, const Problem& p,
                                                  const Piece& piece, int kv_head,
                                                  QueryRow (&rows)[2], WarpPlace warp) {
  if constexpr (HAS_ROPE) inputs.rotation.read(p.rope_inv_freq);
  if (K_BY_CHANNEL) inputs.k_channels.read(p.k_scales, p.k_channels, p.layer(), kv_head, HEAD_DIM);
  if (V_BY_CHANNEL) inputs.v_channels.read(p.v_scales, p.v_channels, p.layer(), kv_head, VALUE_DIM);
  cp_async_wait<STAGES>();
  __syncthreads();
  if constexpr (HAS_ROPE) {
    inputs.rotation.turn_queries(inputs.q, piece.tile.num_rows, [&](int row) {
      return piece.request.position(p.output.place(piece.tile, kv_head, row).token);
    });
    __syncthreads();
  }
  PerRow base = {};
  if constexpr (CONVERTS_QUERIES) {
    convert_queries(inputs);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rows[i].scale *= inputs.q_units[warp.thread_row(i)];
      if (K_BY_CHANNEL) base[i] = inputs.k_channels.base_score(inputs.q, warp.thread_row(i));
    }
  }
  return base;
}

// The products of the warp's queries and its keys in a stage, of which the first is `first_key`.
__device__ __forceinline__ void multiply(Scores& scores, PerRow base, Inputs& inputs, int stage,
                                         WarpPlace warp, int first_key) {
  scores = Scores::of([&](int e) { return base[e / 2 % 2]; });
  if constexpr (HAS_ROPE) {
    multiply_turned_keys(scores, inputs, stage, warp, first_key);
  } else {
    multiply_keys<KEY_COLUMNS>(scores, inputs.q, inputs.stages[stage].k, warp);
  }
  if constexpr (HAS_LATENT)
    multiply_keys<VALUE_COLUMNS>(scores, inputs.latent_q, inputs.stages[stage].v, warp);
  if (SCALES_EACH_KEY) scale_keys(scores, inputs.k_scales[stage] + warp.key);
}

// Leaves the piece's results in `buffers`, for `merge_key_warps`.
__device__ __forceinline__ void attend(Buffers& buffers, const Problem& p, const Piece& piece,
                                       int kv_head) {
  Inputs& inputs = buffers.inputs;
  const WarpPlace warp;
  KeyLoader loader(p, piece, kv_head);
  copy_queries<HEAD_DIM, HEAD_PARTS>(inputs.q, p.q, p, piece.tile, kv_head);
  if constexpr (HAS_LATENT)
    copy_queries<VALUE_DIM>(inputs.latent_q, p.latent_q, p, piece.tile, kv_head);
  cp_async_commit();
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) loader.copy_next(inputs, stage);

  QueryRow rows[2] = {query_row(p, piece.request, piece.tile, kv_head, warp.thread_row(0)),
                      query_row(p, piece.request, piece.tile, kv_head, warp.thread_row(1))};
  const Span tokens = p.tokens_of(piece.tile);
  const Span seen_by_any = p.keys_of_any(piece.request, tokens);
  const Span seen_by_all = p.keys_of_all(piece.request, tokens);
  const float value_scale = V_BY_CHANNEL ? 1.0f : head_scale(p.v_scales, p.layer(), kv_head);
  Softmax softmax;
  if (piece.is_first && warp.key_warp == 0) softmax.start_with_sinks(p, rows);
  Values values = {};
  const PerRow base = prepare_queries(inputs, p, piece, kv_head, rows, warp);

  for (uint32_t step = 0; step < piece.key_tiles.size(); ++step) {
    const int stage = step % STAGES;
    const int first_key = (piece.key_tiles.begin + step) * TILE_KEYS + warp.key;
    const Span keys = {first_key, first_key + WARP_KEYS};
    cp_async_wait<STAGES - 1>();
    sync_stage();
    if (warp.row < piece.tile.num_rows && (keys & seen_by_any).size() > 0) {
      const auto& holes = inputs.holes[stage][warp.key_warp];
      const bool has_holes = holes.any();
      Scores scores;
      multiply(scores, base, inputs, stage, warp, first_key);
      modify_scores(scores, p, piece.request, rows, first_key);
      if (has_holes || !seen_by_all.covers(keys))
        mask_outside_window(scores, rows, first_key, has_holes ? holes.of_thread() : 0);
      shrink_sums(values, softmax.weigh(scores, rows, inputs.v_scales[stage] + warp.key));
      add_weighted_values(values, scores, inputs.stages[stage], warp);
    }
    sync_stage();
    loader.copy_next(inputs, stage);
  }

  const auto [factors, masses] = softmax.totals(value_scale);
  values.scale_rows(factors);
  if constexpr (V_BY_CHANNEL) inputs.v_channels.dequantize(values, warp.column);
  __syncthreads();  // the results take the inputs' place
  stage_results(buffers.results, values, masses, piece.tile.num_rows, warp);
  __syncthreads();
}
