// The warpgroups of mla_fp8_sm90.cu that multiply: the scorer and the followers.
#pragma once

#include "mla/sm90/code_results.cuh"
#include "mla/sm90/scoring.cuh"

class CodeScorer {
 public:
  __device__ explicit CodeScorer(const Params& params) : p(params.problem) {}

  __device__ __forceinline__ void operator()(const Piece& piece) {
    ScoredRows rows(p, piece);
    if (piece.key_tiles.size() > 0) shared.query_pipeline.wait_filled(query_slot);
    for (int tile = piece.key_tiles.begin; tile < piece.key_tiles.end; ++tile) {
      Scores scores;
      await_keys(key_slot, piece, tile);
      start_keys(scores);
      const PerRow shrink = rows.weigh(scores, tile, key_slot.stage, query_slot);
      key_slot.advance();  // the followers give the buffer back
      hand_over(shrink, [&](int stage) { put_weights(stage, scores, shrink); });
    }
    const Softmax::Totals totals = rows.totals();
    hand_over(totals.factors, [&](int stage) { put_rows(handover.masses[stage], totals.masses); });
  }

 private:
  __device__ void start_keys(Scores& scores) {
    const TileOperand q(shared.queries.panels[0]), k(shared.keys[key_slot.stage].panels[0]);
    wgmma_fence();
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      warpgroup_mma<TILE / WGMMA_K_BYTES, Cached>(scores, q.from_row(panel * TILE),
                                                  k.from_row(panel * TILE), panel > 0);
    }
    wgmma_commit();
  }

  __device__ void put_weights(int stage, const Scores& weights, PerRow shrink) {
    const int row = warp * FRAGMENT + lane_index() % FRAGMENT, column = lane_index() / FRAGMENT * 8;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      stmatrix(handover.weights[stage].at(row, step * FRAGMENT + column),
               weights.rounded<float16>(step).elements);
    }
    const bool shrinks = __any_sync(FULL_WARP, shrink[0] != 1.0f || shrink[1] != 1.0f);
    if (lane_index() == 0) handover.shrinks[stage][warp] = shrinks;
    fence_async_shared();
  }

  template <typename Value>
  __device__ void put_rows(Value* rows, const Value (&own)[2]) const {
    if (lane_index() % ROW_LANES > 0) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) rows[warp * FRAGMENT + Scores::row(2 * i)] = own[i];
  }

  template <typename Function>
  __device__ void hand_over(PerRow factors, Function put_rest) {
    Mbarrier& filled = shared.handover_pipeline.acquire(handover_slot);
    put_rows(handover.factors[handover_slot.stage], factors.values);
    put_rest(handover_slot.stage);
    filled.arrive();
    handover_slot.advance();
  }

  const Problem& p;
  Shared& shared = shared_memory<Shared>();
  TileHandovers& handover = shared.handover;
  const int warp = warp_index() % GROUP_WARPS;
  Slot<1> query_slot = {};
  Slot<STAGES> key_slot = {};
  Slot<HANDOVERS> handover_slot = {};
};

class CodeFollower {
 public:
  __device__ explicit CodeFollower(const Params& params) : params(params) {}

  __device__ __forceinline__ void operator()(const Piece& piece) {
    TransposedValues sums = {};
    for (int tile = piece.key_tiles.begin; tile < piece.key_tiles.end; ++tile) {
      shared.key_pipeline.wait_filled(key_slot);
      shared.handover_pipeline.wait_filled(handover_slot);
      if (handover.shrinks[handover_slot.stage].words[0] != 0) sums.scale(factors());
      add_weighted_values(sums);
      release_keys(key_slot);
      release_handover();
    }
    shared.handover_pipeline.wait_filled(handover_slot);
    write_results(params, piece, sums, factors(), handover.masses[handover_slot.stage]);
    release_handover();
  }

 private:
  static constexpr int PAIRS = CHANNEL_TILES / 2;

  // Two tiles of channels for 16 keys. Transposing moves pairs of codes, so a fragment's upper rows
  // get the even channels, and its lower rows the odd ones.
  __device__ void widen_values(Fragment (&values)[2], int step, int pair) {
    using Panel = Panels::Panel;
    const uint32_t first = following_warp() * WARP_CHANNELS, lane = lane_index();
    const uint32_t place =
        Panel::swizzled(lane % FRAGMENT, first % TILE + lane / FRAGMENT * FRAGMENT);
    const uint8_t* rows =
        shared.keys[key_slot.stage].panels[first / TILE].data + step * FRAGMENT * TILE;
    uint32_t codes[4];
    ldmatrix_transposed(codes, rows + (place ^ pair * 2 * FRAGMENT));
#pragma unroll
    for (int m = 0; m < 8; ++m) values[m / 4][m % 4] = widen<float16, Cached>(codes[m / 2], m % 2);
  }

  // A pair of tiles widens while the pair before is multiplied. There are registers for no more.
  __device__ void add_weighted_values(TransposedValues& sums) {
    const TileOperand weights(handover.weights[handover_slot.stage]);
    Fragment values[2][2];
    pin_registers(sums.tiles);
#pragma unroll
    for (int n = 0; n < STEPS * PAIRS; ++n) {
      const int step = n / PAIRS, pair = n % PAIRS;
      auto& now = values[n % 2];
      if (n >= 2) wgmma_wait<1>();
      widen_values(now, step, pair);
      pin_registers(now);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        wgmma<float16, float16, false>(sums.tiles[2 * pair + i], now[i], weights[step], true);
      }
      wgmma_commit();
    }
    wgmma_wait<0>();
    pin_registers(sums.tiles);
  }

  __device__ const float* factors() const { return handover.factors[handover_slot.stage]; }

  __device__ void release_handover() {
    shared.handover_pipeline.release(handover_slot);
    handover_slot.advance();
  }

  const Params& params;
  Shared& shared = shared_memory<Shared>();
  TileHandovers& handover = shared.handover;
  Slot<STAGES> key_slot = {};
  Slot<HANDOVERS> handover_slot = {};
};
