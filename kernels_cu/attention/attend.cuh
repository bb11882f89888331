// FlashAttention on mma.sync: softmax(scores(q k^T)) v, for all the features of problem.cuh.
//
// A block takes one piece at a time: a tile of query rows of one KV head, with a run of key tiles
// that stream through STAGES buffers. Its warps divide the work three ways:
//   QUERY_WARPS  take SLABS times 16 rows each. Prefill has several, and tensor cores bound it.
//   KEY_WARPS    take WARP_KEYS keys of each tile, and merge at the end. Decode has several, and
//                memory bounds it.
//   VALUE_WARPS  take some of v's columns each, where all would not fit a warp's registers. As
//                SCORE_WARPS they divide q's columns too; if that is 1, each finds all scores.
//
// Further constants: Q_VECTOR and KV_VECTOR (elements per load).
#pragma once

#include "attention/loader.cuh"
#include "attention/queries.cuh"
#include "attention/results.cuh"
#include "attention/weights.cuh"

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

// Waits for the queries, and turns and scales them if need be. Sets `rows`.
__device__ __forceinline__ Scorer prepare_queries(Inputs& inputs, const Problem& p,
                                                  const Piece& piece, int kv_head,
                                                  QueryRow (&rows)[SLABS][2], WarpPlace warp) {
#pragma unroll
  for (int i = 0; i < 2 * SLABS; ++i) {
    rows[i / 2][i % 2] = query_row(p, piece.request, piece.tile, kv_head, warp.thread_row(i));
  }
  if constexpr (HAS_ROPE) inputs.rotation.read(p.rope_inv_freq);
  if (K_BY_CHANNEL) inputs.k_channels.read(p.k_scales, p.k_channels, p.layer(), kv_head, HEAD_DIM);
  if (V_BY_CHANNEL) inputs.v_channels.read(p.v_scales, p.v_channels, p.layer(), kv_head, VALUE_DIM);
  cp_async_wait<FIRST_COPIES>();
  __syncthreads();
  if constexpr (HAS_ROPE) {
    inputs.rotation.turn_queries(inputs.q, piece.tile.num_rows, [&](int row) {
      return piece.request.position(p.output.place(piece.tile, kv_head, row).token);
    });
    __syncthreads();
  }
  Scorer scorer;
  if constexpr (CONVERTS_QUERIES) {
    convert_queries(inputs);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) {
      rows[i / 2][i % 2].scale *= inputs.q_units[warp.thread_row(i)];
      if (K_BY_CHANNEL && warp.value_warp % SCORE_WARPS == 0)
        scorer.bases[i / 2][i % 2] = inputs.k_channels.base_score(inputs.q, warp.thread_row(i));
    }
  }
  return scorer;
}

// The rows' windows are found again, which keeps them out of the loop's registers.
__device__ __forceinline__ void mask_edges(Scores (&scores)[SLABS], const Problem& p,
                                           const Piece& piece, int kv_head, WarpPlace warp,
                                           int first_key, uint32_t holes) {
  const auto row = [&](int i) {
    return query_row(p, piece.request, piece.tile, kv_head, computed_once(warp.thread_row(i)));
  };
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
    mask_outside_window(scores[slab], {row(2 * slab), row(2 * slab + 1)}, first_key, holes);
  }
}

// Gives this warp's part of the piece's results. A Loader may need `more`.
template <typename Loader = KeyLoader, typename... More>
__device__ __forceinline__ WarpResults attend(Inputs& inputs, const Problem& p,
                                              const KeyAndValueGroups& groups, const Piece& piece,
                                              int kv_head, const More&... more) {
  const WarpPlace warp;
  Loader loader(p, groups, piece, kv_head, more...);
  start_copies(inputs, loader, p, piece.tile, kv_head);

  const Span tokens = p.tokens_of(piece.tile);
  const Span seen_by_any = p.keys_of_any(piece.request, tokens);
  const Span seen_by_all = p.keys_of_all(piece.request, tokens);
  float value_scale = V_BY_CHANNEL ? 1.0f : head_scale(p.v_scales, p.layer(), kv_head);
  if constexpr (IS_NVFP4) value_scale = groups.v.global_scale[0] * NVFP4_UNIT;
  QueryRow rows[SLABS][2];
  const Scorer scorer = prepare_queries(inputs, p, piece, kv_head, rows, warp);
  Softmax softmax[SLABS];
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
    if constexpr (IS_NVFP4) {
      for (QueryRow& row : rows[slab]) row.scale *= groups.k.global_scale[0] * NVFP4_UNIT;
    }
    if (piece.is_first && warp.key_warp == 0) softmax[slab].start_with_sinks(p, rows[slab]);
  }
  WarpResults results = {};

  for (uint32_t step = 0; step < piece.key_tiles.size(); ++step) {
    const int stage = step % STAGES;
    const int first_key = (piece.key_tiles.begin + step) * TILE_KEYS + warp.key;
    const Span keys = {first_key, first_key + WARP_KEYS};
    loader.wait_for_keys(inputs, stage);
    const bool has_keys = KEY_WARPS == 1 || (keys & seen_by_any).size() > 0;
    const bool has_work = has_keys && warp.row < piece.tile.num_rows;
    if (has_work || STAGES == 1 || USES_TMA) {  // there, all warps wait for the values
      const auto& holes = inputs.holes[stage][warp.key_warp];
      const bool has_holes = holes.any();
      Scores scores[SLABS];
      scorer.multiply(scores, inputs, stage, warp, first_key);
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) {
        modify_scores(scores[slab], p, piece.request, rows[slab], first_key);
      }
      if (__builtin_expect(has_holes || !seen_by_all.covers(keys), false))
        mask_edges(scores, p, piece, kv_head, warp, first_key, has_holes ? holes.of_thread() : 0);
      loader.wait_for_values(inputs);
      weigh(scores, softmax, results.values, rows, inputs.v_scales[stage] + warp.key);
      add_weighted_values(results.values, scores, inputs, stage, warp);
    }
    loader.release(inputs, stage);
  }
  if (COPIES_PAST_END) cp_async_wait<0>();

#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
    const auto [factors, masses] = softmax[slab].totals(value_scale);
    results.values[slab].scale_rows(factors);
    if constexpr (V_BY_CHANNEL) inputs.v_channels.dequantize(results.values[slab], warp.column);
    results.masses[2 * slab] = masses[0];
    results.masses[2 * slab + 1] = masses[1];
  }
  return results;
}
