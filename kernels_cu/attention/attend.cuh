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

#include "attention/code_scores.cuh"
#include "attention/loader.cuh"
#include "attention/queries.cuh"
#include "attention/softmax.cuh"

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

// `multiply_keys` for NVFP4.
__device__ void multiply_grouped_keys(Scores& scores, Inputs& inputs, int stage, WarpPlace warp) {
#pragma unroll
  for (int column = 0; column < KEY_COLUMNS; column += 2 * FRAGMENT) {
    Fragment q[2], k[2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      q[i] = read_fragment<Key>(inputs.q, warp.row, column + i * FRAGMENT);
#pragma unroll
    for (int key = 0; key < WARP_KEYS; key += FRAGMENT) {
      inputs.k_groups[stage].read<false>(k, inputs.stages[stage].k, warp.key + key, column);
#pragma unroll
      for (int i = 0; i < 2; ++i) mma<Key>(scores.part(key / FRAGMENT), q[i], k[i]);
    }
  }
}

__device__ void add_weighted_values(Values& values, const Scores& weights, Inputs& inputs,
                                    int stage, WarpPlace warp) {
#pragma unroll
  for (int key = 0; key < WARP_KEYS; key += FRAGMENT) {
    const Fragment packed = weights.rounded<Weight>(key / FRAGMENT);
    auto& tile = inputs.stages[stage].v;
    Fragment scaled[2];
#pragma unroll
    for (int column = 0; column < WARP_COLUMNS; column += FRAGMENT) {
      RightFragment v;
      if constexpr (IS_NVFP4) {
        if (column % COLUMN_STEP == 0)
          inputs.v_groups[stage].read<true>(scaled, tile, warp.key + key, warp.column + column);
        v.pairs = scaled[column / FRAGMENT % 2];
      } else {
        v.pairs = read_fragment<Weight, true>(tile, warp.key + key, warp.column + column);
      }
      mma<Weight>(values.part(column / FRAGMENT), packed, v);
    }
    if constexpr (V_BY_CHANNEL) {
      constexpr uint32_t ONES = codes::powers_of_two<Weight>(0);
      mma<Weight>(values.part<8>(WARP_COLUMNS / 8), packed, ONES, ONES);
    }
  }
}

// How many of a tile's rows `attend` leaves in the results.
__device__ int count_first_rows(const QueryTile& tile) {
  return RESULT_PASSES > 1 ? min(tile.num_rows, RESULT_ROWS) : tile.num_rows;
}

template <int FIRST_ROW = 0>
__device__ void stage_results(Results& results, const Values& values, const Mass (&masses)[2],
                              int num_rows, WarpPlace warp) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = warp.thread_row(i) - FIRST_ROW;
    if (row >= num_rows) break;
    if (FIRST_ROW > 0 && row < 0) continue;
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
  } else if constexpr (MULTIPLIES_FP8) {
    multiply_codes(scores, inputs.q_codes, inputs.stages[stage].k, warp);
  } else if constexpr (IS_NVFP4) {
    multiply_grouped_keys(scores, inputs, stage, warp);
  } else {
    multiply_keys<KEY_COLUMNS>(scores, inputs.q, inputs.stages[stage].k, warp);
  }
  if constexpr (HAS_LATENT)
    multiply_keys<VALUE_COLUMNS>(scores, inputs.latent_q, inputs.stages[stage].v, warp);
  if (SCALES_EACH_KEY) scale_keys(scores, inputs.k_scales[stage] + warp.key);
}

// Leaves the piece's results in `buffers`, for `merge_key_warps`. If only RESULT_ROWS fit, the
// later ones lie there before, during a call of `write(first_row, num_rows)`. A Loader may need
// `more`.
template <typename Loader = KeyLoader, typename Write = decltype(nullptr), typename... More>
__device__ __forceinline__ void attend(Buffers& buffers, const Problem& p,
                                       const KeyAndValueGroups& groups, const Piece& piece,
                                       int kv_head, Write write = nullptr, const More&... more) {
  Inputs& inputs = buffers.inputs;
  const WarpPlace warp;
  Loader loader(p, groups, piece, kv_head, more...);
  start_copies(inputs, loader, p, piece.tile, kv_head);

  QueryRow rows[2] = {query_row(p, piece.request, piece.tile, kv_head, warp.thread_row(0)),
                      query_row(p, piece.request, piece.tile, kv_head, warp.thread_row(1))};
  const Span tokens = p.tokens_of(piece.tile);
  const Span seen_by_any = p.keys_of_any(piece.request, tokens);
  const Span seen_by_all = p.keys_of_all(piece.request, tokens);
  float value_scale = V_BY_CHANNEL ? 1.0f : head_scale(p.v_scales, p.layer(), kv_head);
  if constexpr (IS_NVFP4) {
    value_scale = groups.v.global_scale[0];
    for (QueryRow& row : rows) row.scale *= groups.k.global_scale[0];
  }
  Softmax softmax;
  if (piece.is_first && warp.key_warp == 0) softmax.start_with_sinks(p, rows);
  Values values = {};
  const PerRow base = prepare_queries(inputs, p, piece, kv_head, rows, warp);

  for (uint32_t step = 0; step < piece.key_tiles.size(); ++step) {
    const int stage = step % STAGES;
    const int first_key = (piece.key_tiles.begin + step) * TILE_KEYS + warp.key;
    const Span keys = {first_key, first_key + WARP_KEYS};
    loader.wait_for_oldest(inputs, stage);
    if (warp.row < piece.tile.num_rows && (keys & seen_by_any).size() > 0) {
      const auto& holes = inputs.holes[stage][warp.key_warp];
      const bool has_holes = holes.any();
      Scores scores;
      multiply(scores, base, inputs, stage, warp, first_key);
      modify_scores(scores, p, piece.request, rows, first_key);
      if (has_holes || !seen_by_all.covers(keys))
        mask_outside_window(scores, rows, first_key, has_holes ? holes.of_thread() : 0);
      shrink_sums(values, softmax.weigh(scores, rows, inputs.v_scales[stage] + warp.key));
      add_weighted_values(values, scores, inputs, stage, warp);
    }
    loader.replace_oldest(inputs, stage);
  }

  const auto [factors, masses] = softmax.totals(value_scale);
  values.scale_rows(factors);
  if constexpr (V_BY_CHANNEL) inputs.v_channels.dequantize(values, warp.column);
  __syncthreads();  // the results take the inputs' place
  if constexpr (RESULT_PASSES > 1) {
    const int later_rows = max(piece.tile.num_rows - RESULT_ROWS, 0);
    stage_results<RESULT_ROWS>(buffers.results, values, masses, later_rows, warp);
    __syncthreads();
    write(RESULT_ROWS, later_rows);
    __syncthreads();
  }
  stage_results(buffers.results, values, masses, count_first_rows(piece.tile), warp);
  __syncthreads();
}
