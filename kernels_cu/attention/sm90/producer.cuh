// The Hopper kernel's first warpgroup. One warp draws pieces and copies their queries, one copies
// keys, and two provide values. How, the `Staging` says:
//   Unstaged      The two copy the values.
//   Untransposed  The second warp copies the values too, and the two transpose them.
//   Unwidened     The second warp copies both as codes, and the two widen both.
#pragma once

#include "attention/sm90/codes.cuh"
#include "attention/sm90/copies.cuh"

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
    filled.arrive_after_cp_async();
    if (lane_index() == 0) filled.arrive();  // publishes the piece
    if (num_rows == 0) return;
    shared.piece_wanted.wait(number % 2);
  }
}

// A tile of keys, by its piece and its number in the request.
struct Step {
  const HeadPiece* piece;
  int tile;

  __device__ KeyTile keys(const Problem& p) const {
    const Span readable = uniform(p.keys_of_any(piece->request, piece->request.tokens));
    return {piece->request, readable, p.layer(), uint32_t(uniform(piece->kv_head)),
            tile * TILE_KEYS};
  }

  // By the one warp that copies keys.
  __device__ void ask_for_next_piece() const {
    const bool is_due = tile == max(piece->key_tiles.end - DRAW_AHEAD, piece->key_tiles.begin);
    if (is_due && lane_index() == 0) shared_memory<Shared>().piece_wanted.arrive();
  }
};

template <typename Visit>
__device__ void for_each_step(Visit visit) {
  Shared& shared = shared_memory<Shared>();
  for (uint32_t number = 0;; ++number) {
    shared.piece_pipeline.wait_filled(piece_slot(number));
    const HeadPiece& piece = shared.pieces[number % PIECES_KEPT];
    if (uniform(piece.tile.num_rows) == 0) return;
    const Span tiles = uniform(piece.key_tiles);
    for (int tile = tiles.begin; tile < tiles.end; ++tile) visit(Step{&piece, tile});
    shared.piece_pipeline.release(piece_slot(number));
  }
}

template <typename Kind>
__device__ void copy_keys(const Params& params, Kind& staging) {
  const Problem& p = params.problem;
  Shared& shared = shared_memory<Shared>();
  const TileCopier<TILE_KEYS, IS_PAGED> k_copier = {p, p.k, params.k_map};
  const TileCopier<TILE_KEYS> v_copier = {p, p.v, params.v_map};
  Slot<KV_STAGES> slot = {};
  Slot<NOTE_STAGES> note_slot = {};
  for_each_step([&](Step step) {
    const KeyTile keys = step.keys(p);
    step.ask_for_next_piece();
    k_copier.copy(keys, shared.k, shared.k_pipeline, slot, &shared.notes[note_slot.stage].holes);
    if constexpr (is_same<Kind, Untransposed>)
      v_copier.copy(keys, staging.v, staging.pipeline, slot);
    slot.advance();
    note_slot.advance();
  });
}

__device__ inline void copy_keys(const Params& params, Unwidened& codes) {
  const Problem& p = params.problem;
  const TileCopier<TILE_KEYS, IS_PAGED> k_copier = {p, p.k, params.k_map};
  const TileCopier<TILE_KEYS> v_copier = {p, p.v, params.v_map};
  Slot<1> slot = {};
  Slot<NOTE_STAGES> note_slot = {};
  for_each_step([&](Step step) {
    const KeyTile keys = step.keys(p);
    step.ask_for_next_piece();
    KeyNotes& notes = shared_memory<Shared>().notes[note_slot.stage];
    k_copier.copy(keys, codes.k, codes.k_pipeline, slot, &notes.holes);
    Mbarrier& filled = codes.k_pipeline.filled[slot.stage];
    if constexpr (HAS_KEY_SCALES) copy_scales(notes, p, keys, filled);
    if constexpr (IS_NVFP4) copy_groups(codes, slot, params, keys, filled);
    v_copier.copy(keys, codes.v, codes.v_pipeline, slot);
    slot.advance();
    note_slot.advance();
  });
}

__device__ inline void provide_values(const Params& params, Unstaged&, int first_key) {
  const Problem& p = params.problem;
  Shared& shared = shared_memory<Shared>();
  const TileCopier<VALUE_WARP_KEYS> copier = {p, p.v, params.v_map, first_key};
  Slot<KV_STAGES> slot = {};
  for_each_step([&](Step step) {
    copier.copy(step.keys(p), shared.v, shared.v_pipeline, slot);
    slot.advance();
  });
}

// By both warps that widen. The fence and barrier of their first tile publish them.
template <typename Tile>
__device__ void fill_with_ones(Tile& tile) {
  constexpr uint32_t ONES = codes::powers_of_two<Weight>(0), LANES = VALUE_WARPS * WARP_SIZE;
  for (int chunk = threadIdx.x % LANES; chunk < sizeof(tile) / CHUNK_BYTES; chunk += LANES)
    store_word(tile.data + chunk * CHUNK_BYTES, uint4{ONES, ONES, ONES, ONES});
}

template <typename Code = Cached>
__device__ void provide_values(const Params&, Unwidened& codes, int first_key) {
  Shared& shared = shared_memory<Shared>();
  Slot<1> code_slot = {};
  Slot<KV_STAGES> slot = {};
  if constexpr (V_HAS_ZEROS) fill_with_ones(shared.ones);
  const auto widen = [&](auto as, auto& to, auto& pipeline, auto& from, auto& code_pipeline,
                         auto& groups) {
    code_pipeline.wait_filled(code_slot);
    Mbarrier& filled = pipeline.acquire(slot);
    widen_rows<decltype(as), Code>(to[slot.stage], from[code_slot.stage], groups[code_slot.parity],
                                   first_key);
    fence_async_shared();
    code_pipeline.release(code_slot);
    filled.arrive();
  };
  for_each_step([&](Step) {
    widen(Key{}, shared.k, shared.k_pipeline, codes.k, codes.k_pipeline, codes.k_groups);
    widen(Weight{}, shared.v, shared.v_pipeline, codes.v, codes.v_pipeline, codes.v_groups);
    code_slot.advance();
    slot.advance();
  });
}

__device__ inline void provide_values(const Params& params, Untransposed& staging, int first_key) {
  constexpr uint32_t ONES = 0x38383838;  // in e4m3
  Shared& shared = shared_memory<Shared>();
  const int row = VALUE_COLUMNS + lane_index() / 4, byte = lane_index() % 4 * CHUNK_BYTES;
  for (ValueOperand& tile : shared.v) {
    store_word(tile.at(row, first_key + byte), uint4{ONES, ONES, ONES, ONES});
  }
  Slot<KV_STAGES> slot = {};
  for_each_step([&](Step) {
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
  auto& staging = shared_memory<Shared>().staging;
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
