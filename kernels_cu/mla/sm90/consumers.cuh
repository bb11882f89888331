// The two warpgroups of the Hopper MLA kernel that multiply: the scorer and the follower.
#pragma once

#include "mla/sm90/results.cuh"

constexpr int SLACK = 8;  // see Softmax

// What the scorer and the follower both do, each with its half of the columns.
template <int FIRST_COLUMN>
class Consumer {
 public:
  __device__ explicit Consumer(const Params& params) : params(params), p(params.problem) {}

 protected:
  using Weights = Fragment[STEPS];

  // Gathered rows need a fence. With boxes they are the queries, and keys at the two ends.
  __device__ void await_keys(const Piece& piece, int tile) {
    shared.key_pipeline.wait_filled(key_slot);
    const bool is_at_end = tile == piece.key_tiles.begin || tile + 1 == piece.key_tiles.end;
    if (!HAS_BOXES || is_at_end) fence_async_shared();
  }

  // Ends a step, and gives the tile's buffer back.
  __device__ void add_weighted_values(Values& values, Weights& weights, PerRow shrink) {
    shrink_sums(values, shrink);
    const TileOperand<Panels::Tile, true> v(shared.keys[key_slot.stage].tile(), 0,
                                            FIRST_COLUMN / TILE);
    pin_registers(values);
    // A move of the weights after the fence would need another, and NVRTC 13.3 then serializes.
    pin_registers(weights);
    wgmma_fence();
    warpgroup_mma<STEPS, T>(values, weights, v, true);
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers(values);
    const int lane = lane_index();
    if (ROW_PEERS == 1 && lane < RELEASING_LANES) shared.key_pipeline.release(key_slot);
    if (ROW_PEERS > 1 && lane < ROW_PEERS) shared.key_pipeline.release_to(key_slot, lane);
    key_slot.advance();
  }

  const Params& params;
  const Problem& p;
  Shared& shared = shared_memory<Shared>();
  Slot<STAGES> key_slot = {};
  Slot<1> handover_slot = {};
};

class Scorer : Consumer<0> {
 public:
  using Consumer::Consumer;

  __device__ __forceinline__ void operator()(const Piece& piece) {
    const QueryRow rows[2] = {query_row(p, piece.request, piece.tile, 0, thread_row(0)),
                              query_row(p, piece.request, piece.tile, 0, thread_row(1))};
    const Span seen_by_all = p.keys_of_all(piece.request, p.tokens_of(piece.tile));
    Softmax softmax;
    if (piece.is_first) softmax.start_with_sinks(p, rows);
    Values values = {};
    if (piece.key_tiles.size() > 0) shared.query_pipeline.wait_filled(query_slot);

    for (int tile = piece.key_tiles.begin; tile < piece.key_tiles.end; ++tile) {
      const Span keys = {tile * TILE, (tile + 1) * TILE};
      Scores scores;
      await_keys(piece, tile);
      const auto& holes = shared.holes[key_slot.stage];
      start_keys(scores);
      const bool has_holes = holes.any();
      wgmma_wait<0>();
      pin_registers(scores);
      if (tile + 1 == piece.key_tiles.end) release_queries();
      if (HAS_KEY_SCALES) scale_keys(scores, shared.key_scales[key_slot.stage]);
      modify_scores(scores, p, piece.request, rows, keys.begin);
      if (has_holes || !seen_by_all.covers(keys)) {
        mask_outside_window(scores, rows, keys.begin, has_holes ? holes.of_thread() : 0);
      }
      const PerRow shrink = softmax.weigh<SLACK>(scores, rows, shared.key_scales[key_slot.stage]);
      Weights weights;
#pragma unroll
      for (int step = 0; step < STEPS; ++step) weights[step] = scores.rounded<T>(step);
      hand_over(shrink, &weights);
      add_weighted_values(values, weights, shrink);
    }

    const auto [factors, masses] = softmax.totals(head_scale(p.v_scales, p.layer(), 0));
    hand_over(factors, nullptr);
    write_results<0>(params, piece, values, factors, masses);
  }

 private:
  using Scores = Accumulator<TILE>;

  __device__ void start_keys(Scores& scores) {
    const TileOperand q(shared.queries.tile()), k(shared.keys[key_slot.stage].tile());
    wgmma_fence();
    warpgroup_mma<PANELS * STEPS, T>(scores, q, k);
    wgmma_commit();
  }

  __device__ void release_queries() {
    if (lane_index() == 0) shared.query_pipeline.release(query_slot);
    query_slot.advance();
  }

  __device__ void hand_over(PerRow factors, const Weights* weights) {
    Mbarrier& filled = shared.handover_pipeline.acquire(handover_slot);
    shared.handover.factors[group_thread()] = factors;
#pragma unroll
    for (int step = 0; weights && step < STEPS; ++step) {
      shared.handover.weights[step][group_thread()] = (*weights)[step];
    }
    filled.arrive();
    handover_slot.advance();
  }

  Slot<1> query_slot = {};
};

class Follower : Consumer<HALF> {
 public:
  using Consumer::Consumer;

  __device__ __forceinline__ void operator()(const Piece& piece) {
    const Handover& handover = shared.handover;
    Values values = {};
    for (int tile = piece.key_tiles.begin; tile < piece.key_tiles.end; ++tile) {
      await_keys(piece, tile);
      shared.handover_pipeline.wait_filled(handover_slot);
      const PerRow shrink = handover.factors[group_thread()];
      Weights weights;
#pragma unroll
      for (int step = 0; step < STEPS; ++step)
        weights[step] = handover.weights[step][group_thread()];
      release_handover();
      add_weighted_values(values, weights, shrink);
    }
    shared.handover_pipeline.wait_filled(handover_slot);
    write_results<HALF>(params, piece, values, handover.factors[group_thread()], {});
    release_handover();
  }

 private:
  __device__ void release_handover() {
    shared.handover_pipeline.release(handover_slot);
    handover_slot.advance();
  }
};
