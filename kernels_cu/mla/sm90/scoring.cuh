// What the scorers of both Hopper MLA kernels do with a tile of keys.
#pragma once

#include "mla/sm90/layout.cuh"

using Scores = Accumulator<TILE>;

// Gathered rows need a fence. With boxes they are the queries, and keys at the two ends.
__device__ inline void await_keys(Slot<STAGES> slot, const Piece& piece, int tile) {
  shared_memory<Shared>().key_pipeline.wait_filled(slot);
  const bool is_at_end = tile == piece.key_tiles.begin || tile + 1 == piece.key_tiles.end;
  if (!HAS_BOXES || is_at_end) fence_async_shared();
}

// By a whole warp.
__device__ inline void release_keys(Slot<STAGES>& slot) {
  auto& pipeline = shared_memory<Shared>().key_pipeline;
  const int lane = lane_index();
  if (ROW_PEERS == 1 && lane < RELEASING_LANES) pipeline.release(slot);
  if (ROW_PEERS > 1 && lane < ROW_PEERS) pipeline.release_to(slot, lane);
  slot.advance();
}

// A thread's two rows of a piece.
class ScoredRows {
 public:
  __device__ ScoredRows(const Problem& p, const Piece& piece)
      : p(p),
        piece(piece),
        rows{query_row(p, piece.request, piece.tile, 0, thread_row(0)),
             query_row(p, piece.request, piece.tile, 0, thread_row(1))},
        seen_by_all(p.keys_of_all(piece.request, p.tokens_of(piece.tile))) {
    if (piece.is_first) softmax.start_with_sinks(p, rows);
  }

  // Waits for a tile's scores, and turns them into weights. After the last tile it gives the
  // queries' buffer back. Gives the factors by which earlier sums must shrink.
  __device__ __forceinline__ PerRow weigh(Scores& scores, int tile, int stage,
                                          Slot<1>& query_slot) {
    constexpr int SLACK = 8;  // see Softmax
    Shared& shared = shared_memory<Shared>();
    const Span keys = {tile * TILE, (tile + 1) * TILE};
    const auto& holes = shared.holes[stage];
    const bool has_holes = holes.any();
    wgmma_wait<0>();
    pin_registers(scores);
    if (tile + 1 == piece.key_tiles.end) {
      if (lane_index() == 0) shared.query_pipeline.release(query_slot);
      query_slot.advance();
    }
    if (HAS_KEY_SCALES) scale_keys(scores, shared.key_scales[stage]);
    modify_scores(scores, p, piece.request, rows, keys.begin);
    if (has_holes || !seen_by_all.covers(keys)) {
      mask_outside_window(scores, rows, keys.begin, has_holes ? holes.of_thread() : 0);
    }
    return softmax.weigh<SLACK>(scores, rows, shared.key_scales[stage]);
  }

  __device__ Softmax::Totals totals() const {
    return softmax.totals(head_scale(p.v_scales, p.layer(), 0));
  }

 private:
  const Problem& p;
  const Piece& piece;
  const QueryRow rows[2];
  const Span seen_by_all;
  Softmax softmax;
};
