// The two warpgroups of mla_sm90.cu that multiply: the scorer and the follower.
#pragma once

#include "mla/sm90/results.cuh"
#include "mla/sm90/scoring.cuh"

// What the scorer and the follower both do, each with its half of the columns.
template <int FIRST_COLUMN>
class Consumer {
 public:
  __device__ explicit Consumer(const Params& params) : params(params), p(params.problem) {}

 protected:
  using Weights = Fragment[STEPS];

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
    release_keys(key_slot);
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
    ScoredRows rows(p, piece);
    Values values = {};
    if (piece.key_tiles.size() > 0) shared.query_pipeline.wait_filled(query_slot);

    for (int tile = piece.key_tiles.begin; tile < piece.key_tiles.end; ++tile) {
      Scores scores;
      await_keys(key_slot, piece, tile);
      start_keys(scores);
      const PerRow shrink = rows.weigh(scores, tile, key_slot.stage, query_slot);
      Weights weights;
#pragma unroll
      for (int step = 0; step < STEPS; ++step) weights[step] = scores.rounded<T>(step);
      hand_over(shrink, &weights);
      add_weighted_values(values, weights, shrink);
    }

    const auto [factors, masses] = rows.totals();
    hand_over(factors, nullptr);
    write_results<0>(params, piece, values, factors, masses);
  }

 private:
  __device__ void start_keys(Scores& scores) {
    const TileOperand q(shared.queries.tile()), k(shared.keys[key_slot.stage].tile());
    wgmma_fence();
    warpgroup_mma<PANELS * STEPS, T>(scores, q, k);
    wgmma_commit();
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
      await_keys(key_slot, piece, tile);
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
