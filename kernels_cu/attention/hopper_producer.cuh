// The Hopper kernel's first warpgroup. One warp draws pieces and copies their queries, one copies
// keys, and two copy values. If those have 8 bits, the second copies both, and the other two
// transpose the values for a product in FP8, or else widen keys and values.
#pragma once

#include "attention/hopper_copies.cuh"

// The next piece is drawn when so many tiles of keys are left to copy. 4 was no faster on an H200.
constexpr int DRAW_AHEAD = 2;

__device__ inline Slot<PIECES_KEPT> piece_slot(uint32_t number) {
  return {number % PIECES_KEPT, number / PIECES_KEPT % 2};
}

// The warp that draws pieces. It waits with each until the keys of the last are nearly all on their
// way, so that a block which is behind does not hold work that another could do.
__device__ inline void deal_pieces(const Params& params) {
  const Problem& p = params.problem;
  Shared& shared = shared_memory<Shared>();
  PieceSource source(p, params.work, params.splits);
  Slot<Q_STAGES> slot = {};
  for (uint32_t number = 0;; ++number, slot.advance()) {
    const HeadPiece piece = source.draw();
    Mbarrier& drawn = shared.piece_pipeline.acquire(piece_slot(number));
    if (lane_index() == 0) {
      shared.pieces[number % PIECES_KEPT] = piece;
      drawn.arrive();
    }
    const int num_rows = uniform(piece.tile.num_rows);
    Mbarrier& filled = shared.q_pipeline.acquire(slot);
#pragma unroll 1
    for (int first = 0; first < ceil_div(num_rows, WGMMA_M) * WGMMA_M; first += WARP_SIZE) {
      const int row = first + lane_index();
      const RowPlace at = p.output.place(piece.tile, piece.kv_head, row);
      const Query* query = at.in(p.q);
      gather_rows<WARP_SIZE>(shared.q[slot.stage], first, row < num_rows ? query : nullptr);
    }
    filled.hold_for_cp_async();
    filled.arrive();
    if (num_rows == 0) return;
    shared.piece_wanted.wait(number % 2);
  }
}

// Calls `visit(keys, wants_next_piece)` for each tile of keys of each piece.
template <typename Visit>
__device__ void for_each_key_tile(const Problem& p, Visit visit) {
  Shared& shared = shared_memory<Shared>();
  const uint32_t layer = p.layer();
  for (uint32_t number = 0;; ++number) {
    shared.piece_pipeline.wait_filled(piece_slot(number));
    const HeadPiece& piece = shared.pieces[number % PIECES_KEPT];
    if (uniform(piece.tile.num_rows) == 0) return;
    const Request request = piece.request;
    const Span readable = uniform(p.keys_of_any(request, request.tokens));
    const Span tiles = uniform(piece.key_tiles);
    const uint32_t kv_head = uniform(piece.kv_head);
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      const KeyTile keys = {request, readable, layer, kv_head, tile * TILE_KEYS};
      visit(keys, tile == max(tiles.end - DRAW_AHEAD, tiles.begin));
    }
    shared.piece_pipeline.release(piece_slot(number));
  }
}

template <typename Tile>
__device__ void copy_codes(const TileCopier<TILE_KEYS>& copier, const KeyTile& keys,
                           Tile (&ring)[KV_STAGES], Pipeline<KV_STAGES>& pipeline,
                           Mbarrier (&landed)[KV_STAGES], Slot<KV_STAGES> slot) {
  copier.copy(keys, codes_of(ring[slot.stage]), [&]() -> Mbarrier& {
    pipeline.acquire(slot);
    return landed[slot.stage];
  });
}

template <typename Staging>
__device__ void copy_keys(const Params& params, Staging& staging) {
  const Problem& p = params.problem;
  Shared& shared = shared_memory<Shared>();
  const TileCopier<TILE_KEYS> k_copier = {p, p.k, params.k_map}, v_copier = {p, p.v, params.v_map};
  Slot<KV_STAGES> slot = {};
  for_each_key_tile(p, [&](const KeyTile& keys, bool wants_next_piece) {
    if (wants_next_piece && lane_index() == 0) shared.piece_wanted.arrive();
    if constexpr (WIDENS) {
      copy_codes(k_copier, keys, shared.k, shared.k_pipeline, shared.k_landed, slot);
      copy_codes(v_copier, keys, shared.v, shared.v_pipeline, shared.v_landed, slot);
    } else {
      k_copier.copy(keys, shared.k, shared.k_pipeline, slot);
    }
    if constexpr (Staging::IS_USED) v_copier.copy(keys, staging.v, staging.pipeline, slot);
    slot.advance();
  });
}

// Tells the consumers that this thread has written its part of a stage.
__device__ inline void publish(Mbarrier& filled) {
  fence_async_shared();
  filled.arrive();
}

template <typename Code = Cached>
__device__ void provide_values(const Params& params, Untransposed<false>&, int first_key) {
  const Problem& p = params.problem;
  Shared& shared = shared_memory<Shared>();
  const TileCopier<VALUE_WARP_KEYS> copier = {p, p.v, params.v_map, first_key};
  Slot<KV_STAGES> slot = {};
  for_each_key_tile(p, [&](const KeyTile& keys, bool) {
    if constexpr (sizeof(Code) == 1) {
      shared.k_landed[slot.stage].wait(slot.parity);
      widen_rows<Query, Code>(shared.k[slot.stage], first_key);
      publish(shared.k_pipeline.filled[slot.stage]);
      shared.v_landed[slot.stage].wait(slot.parity);
      widen_rows<Weight, Code>(shared.v[slot.stage], first_key);
      publish(shared.v_pipeline.filled[slot.stage]);
    } else {
      copier.copy(keys, shared.v, shared.v_pipeline, slot);
    }
    slot.advance();
  });
}

__device__ inline void provide_values(const Params& params, Untransposed<true>& staging,
                                      int first_key) {
  constexpr uint32_t ONES = 0x38383838;  // in e4m3
  Shared& shared = shared_memory<Shared>();
  const int row = VALUE_COLUMNS + lane_index() / 4, byte = lane_index() % 4 * CHUNK_BYTES;
  for (ValueOperand& tile : shared.v) {
    store_word(tile.at(row, first_key + byte), uint4{ONES, ONES, ONES, ONES});
  }
  Slot<KV_STAGES> slot = {};
  for_each_key_tile(params.problem, [&](const KeyTile&, bool) {
    staging.pipeline.wait_filled(slot);
    Mbarrier& filled = shared.v_pipeline.acquire(slot);
    transpose_values(shared.v[slot.stage], staging.v, slot.stage, first_key);
    fence_async_shared();
    staging.pipeline.release(slot);
    __syncwarp();
    if (lane_index() == 0) filled.arrive();
    slot.advance();
  });
}

__device__ __forceinline__ void produce(const Params& params) {
  auto& staging = shared_memory<Shared>().untransposed;
  const int warp = warp_index();
  if (warp == 0) {
    deal_pieces(params);
  } else if (warp == 1) {
    copy_keys(params, staging);
  } else {
    provide_values(params, staging, warp % VALUE_WARPS * VALUE_WARP_KEYS);
  }
  cp_async_commit();
  cp_async_wait<0>();  // a thread's copies must not outlive it
}
