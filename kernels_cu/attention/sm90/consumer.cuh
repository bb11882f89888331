// A consumer warpgroup of the Hopper kernel: attention for 64 rows of each piece.
//
// A step starts two products, q k^T for this tile of keys and weights v for the tile before, and
// does this tile's softmax while the second runs. Steps go on across the end of a piece. The two
// consumers start their products in turns (ping-pong), so one's softmax hides behind the other's.
#pragma once

#include "attention/sm90/queries.cuh"
#include "attention/sm90/results.cuh"
#include "attention/sm90/values.cuh"
#include "common/ptx/sync.cuh"

class Consumer {
 public:
  __device__ explicit Consumer(const Params& params) : params(params), p(params.problem) {}

  __device__ __forceinline__ void run() {
    if (index == CONSUMERS - 1) end_turn();
    const HeadPiece* piece = next_piece();
    while (uniform(piece->tile.num_rows) > 0) {
      if (has_rows(*piece)) {
        piece = attend_from(piece);
      } else {
        sit_out(*piece);
        piece = next_piece();
      }
    }
    if (index == 0) await_turn();
  }

 private:
  // Goes on up to a piece in which this consumer has no rows, and gives that one.
  __device__ __forceinline__ const HeadPiece* attend_from(const HeadPiece* piece) {
    read_queries(*piece);
    start_products<false>();
    begin(*piece);
    weigh<false>(*piece);
    values.round(scores);
    while (true) {
      while (key_tiles.begin < key_tiles.end) step(*piece);
      if (!Q_IN_REGISTERS && Q_STAGES > 1) release_queries();
      const HeadPiece& finished = *piece;
      piece = next_piece();
      if (!has_rows(*piece)) {
        start_values();
        values.prepare(softmax);
        await_values();
        finish(finished, softmax);
        return piece;
      }
      read_queries(*piece);
      start_products<true>();
      const Softmax finished_softmax = softmax;
      begin(*piece);
      weigh<true>(*piece);
      await_values();
      values.round(scores);
      finish(finished, finished_softmax);
    }
  }

  __device__ __forceinline__ void step(const HeadPiece& piece) {
    start_products<true>();
    weigh<true>(piece);
    await_values();
    values.round(scores);
    values.shrink();
  }

  // Keeps the barriers going, and leaves the tensor cores to the other consumer.
  __device__ void sit_out(const HeadPiece& piece) {
    release_queries();
#pragma unroll 1
    for (int steps = uniform(piece.key_tiles.size()); steps > 0; --steps) {
      shared.k_pipeline.wait_filled(k_slot);
      await_turn();
      end_turn();
      release_keys();
      note_slot.advance();
      shared.v_pipeline.wait_filled(v_slot);
      release_values();
    }
  }

  __device__ const HeadPiece* next_piece() {
    shared.q_pipeline.wait_filled(q_slot);
    return &shared.pieces[pieces_seen++ % PIECES_KEPT];
  }

  __device__ bool has_rows(const HeadPiece& piece) const {
    return index * WGMMA_M < uniform(piece.tile.num_rows);
  }

  __device__ void await_turn() const { barrier_sync(1 + index, 2 * WARPGROUP_SIZE); }
  __device__ void end_turn() const {
    barrier_arrive(1 + (index + 1) % CONSUMERS, 2 * WARPGROUP_SIZE);
  }

  // By every lane that has read scales itself, or else by one.
  __device__ void release_keys() {
    if (HAS_KEY_SCALES || elect_one()) shared.k_pipeline.release(k_slot);
    k_slot.advance();
  }

  __device__ void release_values() {
    if (elect_one()) shared.v_pipeline.release(v_slot);
    v_slot.advance();
  }

  // By every lane, since each has read q itself.
  __device__ void release_queries() {
    shared.q_pipeline.release(q_slot);
    q_slot.advance();
  }

  __device__ void read_queries(const HeadPiece& piece) {
    const auto channels = HeadChannels::of(p.k_scales, p.k_channels, p.layer(), piece.kv_head);
    queries.read(shared.q[q_slot.stage], warp, channels);
    if (Q_IN_REGISTERS) release_queries();
  }

  __device__ void begin(const HeadPiece& piece) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rows[i] = query_row(p, piece.request, piece.tile, piece.kv_head, thread_row(warp, i));
      if (CONVERTS_QUERIES) rows[i].scale *= queries.units[i];
      if (IS_NVFP4) rows[i].scale *= params.groups.k.global_scale[0];
    }
    softmax = {};
    if (piece.is_first) softmax.start_with_sinks(p, rows);
    key_tiles = uniform(piece.key_tiles);
    seen_by_all = uniform(piece.seen_by_all);
  }

  template <bool WITH_VALUES>
  __device__ void start_products() {
    shared.k_pipeline.wait_filled(k_slot);
    const TileOperand q(shared.q[q_slot.stage], index * WGMMA_M);
    const TileOperand k(shared.k[k_slot.stage]);
    await_turn();
    wgmma_fence();
    if constexpr (Q_IN_REGISTERS) {
      warpgroup_mma<KEY_STEPS, Key>(scores, queries.fragments, k);
    } else {
      warpgroup_mma<KEY_STEPS, Key>(scores, q, k);
    }
    wgmma_commit();
    if (WITH_VALUES) start_values();
    end_turn();
    if (WITH_VALUES) values.prepare(softmax);
  }

  __device__ void start_values() {
    shared.v_pipeline.wait_filled(v_slot);
    wgmma_fence();
    values.start(shared.v[v_slot.stage]);
    wgmma_commit();
  }

  template <bool WITH_VALUES>
  __device__ void weigh(const HeadPiece& piece) {
    const int first_key = key_tiles.begin++ * TILE_KEYS;
    const KeyNotes& notes = shared.notes[note_slot.stage];
    note_slot.advance();
    const bool has_holes = notes.holes.any();  // while the products run
    wgmma_wait<WITH_VALUES ? 1 : 0>();
    pin_registers(scores);
    release_keys();
    if (!Q_IN_REGISTERS && Q_STAGES == 1 && key_tiles.begin == key_tiles.end) release_queries();
    if (K_HAS_ZEROS)
      scores = Scores::of([&](int e) { return scores[e] + queries.bases[e / 2 % 2]; });
    if (SCALES_EACH_KEY) scale_keys(scores, notes.k_scales);
    modify_scores(scores, p, piece.request, rows, first_key);
    if (has_holes || !seen_by_all.covers({first_key, first_key + TILE_KEYS})) {
      mask_outside_window(scores, rows, first_key, has_holes ? notes.holes.of_thread() : 0);
    }
    values.weigh(scores, softmax, rows, notes.v_scales);
    pin_registers(scores);
  }

  __device__ void await_values() {
    wgmma_wait<0>();
    release_values();
    values.collect();
  }

  __device__ void finish(const HeadPiece& piece, const Softmax& its_softmax) {
    if (V_BY_CHANNEL)
      values.dequantize(HeadChannels::of(p.v_scales, p.v_channels, p.layer(), piece.kv_head));
    write_results(params, piece, warp, values.sums, values.completed(its_softmax));
    values.clear();
  }

  const Params& params;
  const Problem& p;
  Shared& shared = shared_memory<Shared>();
  const int index = warpgroup_index() - 1;
  const int warp = warp_index() - PRODUCER_WARPS;
  uint32_t pieces_seen = 0;
  Slot<Q_STAGES> q_slot = {};
  Slot<KV_STAGES> k_slot = {};
  Slot<KV_STAGES> v_slot = {};
  Slot<NOTE_STAGES> note_slot = {};

  QueryRow rows[2];
  Span key_tiles;  // that are left
  Span seen_by_all;
  Softmax softmax;
  Queries queries;
  Scores scores;
  WeightedValues<Weight> values;
};
