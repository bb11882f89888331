// The Hopper kernel's first warpgroup. One warp draws pieces and copies their queries, one copies
// keys, and two copy values.
//
// Where all of a warp's keys in a tile exist, in runs of BOX_KEYS, the copy engine moves them.
// Otherwise the lanes gather rows with cp_async, and put zeros for missing ones: a weight of zero
// would not cancel a NaN in an unused slot.
#pragma once

#include "attention/hopper_layout.cuh"
#include "common/ptx/async_copy.cuh"
#include "common/ptx/mma.cuh"

// The next piece is drawn when so many tiles of keys are left to copy. 4 was no faster on an H200.
constexpr int DRAW_AHEAD = 2;

// Copies the row that each of the first ROWS lanes points at, or zeros for a null pointer. Eight
// lanes copy a row together. They get its address through shared memory, four at a time, because
// ptxas would wait for shuffles one by one.
template <int ROWS, int TILE, int ROW_BYTES>
__device__ void gather_rows(Panels<TILE, ROW_BYTES>& tile, int first_row, const void* own_row) {
  constexpr int LANES = PANEL_BYTES / CHUNK_BYTES, BATCH = 4, PASS_ROWS = WARP_SIZE / LANES * BATCH;
  const int row = lane_index() / LANES * BATCH, byte = lane_index() % LANES * CHUNK_BYTES;
  uint64_t* sources = shared_memory<Shared>().gathered_rows + threadIdx.x - lane_index();
  __syncwarp();
  sources[lane_index()] = uint64_t(own_row);
  __syncwarp();
#pragma unroll 1
  for (int first = 0; first < ROWS; first += PASS_ROWS) {
    const auto batch = load<BATCH>(sources + first + row);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      uint8_t* chunk = tile.at(row + i, byte) + (first_row + first) * PANEL_BYTES;
#pragma unroll
      for (int start = 0; start < ROW_BYTES; start += PANEL_BYTES) {
        const bool is_read = batch[i] != 0 && start + byte < ROW_BYTES;
        cp_async(chunk + tile.offset(start), reinterpret_cast<uint8_t*>(batch[i]) + start + byte,
                 is_read);
      }
    }
  }
}

// One arrival for the warp, which counts once the copies of all its lanes have landed.
__device__ inline void arrive_after_gather(Mbarrier& filled) {
  filled.hold_for_cp_async();
  __syncwarp();
  if (lane_index() == 0) filled.arrive();
}

// The warp that draws pieces. It waits with each until the keys of the last are nearly all on their
// way, so that a block which is behind does not hold work that another could do.
__device__ inline void deal_pieces(const Params& params) {
  const Problem& p = params.problem;
  Shared& shared = shared_memory<Shared>();
  const int first_queue = blockIdx.x % 3 == 2 ? FEW_ROWS : MANY_ROWS;
  PieceSource source(p, params.work, params.splits, first_queue);
  Slot<Q_STAGES> slot = {};
  for (uint32_t number = 0;; ++number, slot.advance()) {
    const HeadPiece piece = source.draw();
    if (lane_index() == 0) {
      shared.pieces[number % PIECES_KEPT] = piece;
      shared.piece_drawn[number % PIECES_KEPT].arrive();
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
    arrive_after_gather(filled);
    if (num_rows == 0) return;
    shared.piece_wanted.wait(number % 2);
  }
}

// Copies KEYS rows, from `first_row` on, of every tile of k or v.
template <int KEYS>
class TileCopier {
 public:
  __device__ TileCopier(const Problem& p, const Rows<const Cached>& array, const TensorMap& map,
                        int first_row)
      : p(p), array(array), map(map), first_row(first_row) {}

  // Calls `visit(wants_next_piece)` for each tile of each piece. It may call `copy`.
  template <typename Visit>
  __device__ void for_each_tile(Visit visit) {
    Shared& shared = shared_memory<Shared>();
    for (uint32_t number = 0;; ++number) {
      shared.piece_drawn[number % PIECES_KEPT].wait(number / PIECES_KEPT % 2);
      const HeadPiece& piece = shared.pieces[number % PIECES_KEPT];
      if (uniform(piece.tile.num_rows) == 0) return;
      request = piece.request;
      kv_head = uniform(piece.kv_head);
      readable = uniform(p.keys_of_any(request, request.tokens));
      const Span tiles = uniform(piece.key_tiles);
      for (int tile = tiles.begin; tile < tiles.end; ++tile) {
        first_key = tile * TILE_KEYS + first_row;
        visit(tile == max(tiles.end - DRAW_AHEAD, tiles.begin));
      }
    }
  }

  // `acquire` waits for the buffer and gives its barrier. The table is read before that.
  template <typename Tile, typename Acquire>
  __device__ void copy(Tile& tile, Acquire acquire) const {
    if constexpr (BOX_KEYS > 0) {
      if (readable.covers({first_key, first_key + KEYS})) return copy_boxes(tile, acquire);
    }
    gather(tile, acquire);
  }

 private:
  template <typename Tile, typename Acquire>
  __device__ void copy_boxes(Tile& tile, Acquire acquire) const {
    constexpr int BOXES = KEYS / (BOX_KEYS > 0 ? BOX_KEYS : 1);
    const int key = first_key + min(lane_index(), BOXES - 1) * BOX_KEYS;
    const KeyPlace place = p.place(request, key, p.table_entry(request, key));
    Mbarrier& filled = acquire();
    if (elect_one()) filled.arrive_expecting(KEYS * PANEL_BYTES * tile.COUNT);
#pragma unroll
    for (int box = 0; box < BOXES; ++box) {
      const int page = __shfl_sync(FULL_WARP, array.strides[1] ? place.page : 0, box);
      const int slot = __shfl_sync(FULL_WARP, place.slot, box);
      if (elect_one()) {
#pragma unroll
        for (int panel = 0; panel < tile.COUNT; ++panel) {
          const int at[] = {int(layer), page, slot, int(kv_head),
                            int(panel * PANEL_BYTES / sizeof(Cached))};
          void* rows =
              tile.bytes + panel * tile.STRIDE + (first_row + box * BOX_KEYS) * PANEL_BYTES;
          tma_load(rows, map, at, filled);
        }
      }
      __syncwarp();
    }
  }

  template <typename Tile, typename Acquire>
  __device__ void gather(Tile& tile, Acquire acquire) const {
    constexpr int RUN_KEYS = KEYS % WARP_SIZE == 0 ? WARP_SIZE : WARP_SIZE / 2;
    int entries[KEYS / RUN_KEYS];
#pragma unroll
    for (int run = 0; run < KEYS / RUN_KEYS; ++run) {
      const int key = first_key + run * RUN_KEYS + lane_index();
      entries[run] = readable.has(key) ? p.table_entry(request, key) : 0;
    }
    Mbarrier& filled = acquire();
#pragma unroll
    for (int run = 0; run < KEYS / RUN_KEYS; ++run) {
      const int key = first_key + run * RUN_KEYS + lane_index();
      const KeyPlace at = p.place(request, key, entries[run]);
      const Cached* row = array.row(layer, at.page, at.slot, kv_head);
      gather_rows<RUN_KEYS>(tile, first_row + run * RUN_KEYS, readable.has(key) ? row : nullptr);
    }
    arrive_after_gather(filled);
  }

  const Problem& p;
  const Rows<const Cached>& array;
  const TensorMap& map;
  const int first_row;
  const uint32_t layer = p.layer();
  Request request;
  uint32_t kv_head;
  Span readable;
  int first_key;
};

__device__ inline void copy_keys(const Params& params) {
  Shared& shared = shared_memory<Shared>();
  TileCopier<TILE_KEYS> copier(params.problem, params.problem.k, params.k_map, 0);
  Slot<KV_STAGES> slot = {};
  copier.for_each_tile([&](bool wants_next_piece) {
    if (wants_next_piece && lane_index() == 0) shared.piece_wanted.arrive();
    copier.copy(shared.k[slot.stage],
                [&]() -> Mbarrier& { return shared.k_pipeline.acquire(slot); });
    slot.advance();
  });
}

__device__ inline void copy_values(const Params& params, int first_row) {
  Shared& shared = shared_memory<Shared>();
  TileCopier<VALUE_WARP_KEYS> copier(params.problem, params.problem.v, params.v_map, first_row);
  Slot<KV_STAGES> slot = {};
  copier.for_each_tile([&](bool) {
    copier.copy(shared.v[slot.stage],
                [&]() -> Mbarrier& { return shared.v_pipeline.acquire(slot); });
    slot.advance();
  });
}

// Turns the bytes of WARP_SIZE keys into columns.
//
// A lane's weights are for keys 2t, 2t + 1, 8 + 2t and 9 + 2t of every 16, where wgmma expects 4t
// to 4t + 3. Storing the values' keys in that order saves moving the weights between lanes.
__device__ inline void transpose_values(ValueOperand& to, ValuePanels& from, int first_key) {
  constexpr int BATCH = PRODUCER_REGISTERS >= 40 ? 4 : 2;
  // A lane gets two columns. Half the lanes store the odd one first, against bank conflicts.
  const int lane = lane_index(), column = lane % 8 * 2 + (lane / 4 + lane / 8) % 2;
  const uint32_t first_bytes = lane < 16 ? 0x6420 : 0x7531, second_bytes = first_bytes ^ 0x1111;
  uint8_t* columns = to.bytes + swizzled_offset(column, first_key + lane / 16 * 16);
#pragma unroll
  for (int first = 0; first < VALUE_COLUMNS; first += BATCH * CHUNK_BYTES) {
    uint32_t pairs[BATCH][4];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      ldmatrix_transposed(pairs[i], from.at(first_key + lane, first + i * CHUNK_BYTES));
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      uint32_t quads[4];
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        const uint32_t* halves = pairs[i] + m / 2 * 2;
        quads[m] = __byte_perm(halves[0], halves[1], m % 2 ? second_bytes : first_bytes);
      }
      stmatrix(columns + (first + i * CHUNK_BYTES) * PANEL_BYTES, quads);
    }
  }
}

// Transposes each tile while the next one is on its way.
template <typename Staging>
__device__ void copy_fp8_values(const Params& params, Staging& staging, int first_row) {
  Shared& shared = shared_memory<Shared>();
  TileCopier<VALUE_WARP_KEYS> copier(params.problem, params.problem.v, params.v_map, first_row);
  auto& staged = staging.filled[first_row / VALUE_WARP_KEYS];
  Slot<Staging::STAGES> arriving = {}, arrived = {};
  Slot<KV_STAGES> slot = {};
  constexpr uint32_t ONES = 0x38383838;
  for (ValueOperand& tile : shared.v) {
    const int row = VALUE_COLUMNS + lane_index() / 4,
              key = first_row + lane_index() % 4 * CHUNK_BYTES;
    store_word(tile.at(row, key), uint4{ONES, ONES, ONES, ONES});
  }
  bool has_begun = false;
  const auto deliver = [&] {
    staged[arrived.stage].wait(arrived.parity);
    Mbarrier& filled = shared.v_pipeline.acquire(slot);
#pragma unroll 1
    for (int key = first_row; key < first_row + VALUE_WARP_KEYS; key += WARP_SIZE) {
      transpose_values(shared.v[slot.stage], staging.v[arrived.stage], key);
    }
    fence_async_shared();
    __syncwarp();
    if (lane_index() == 0) filled.arrive();
    arrived.advance();
    slot.advance();
  };
  copier.for_each_tile([&](bool) {
    copier.copy(staging.v[arriving.stage], [&]() -> Mbarrier& { return staged[arriving.stage]; });
    arriving.advance();
    if (has_begun) deliver();
    has_begun = true;
  });
  if (has_begun) deliver();
}

__device__ __forceinline__ void produce(const Params& params) {
  const int warp = warp_index(), first_value_row = warp % VALUE_WARPS * VALUE_WARP_KEYS;
  if (warp == 0) {
    deal_pieces(params);
  } else if (warp == 1) {
    copy_keys(params);
  } else if constexpr (IS_FP8) {
    copy_fp8_values(params, shared_memory<Shared>().untransposed, first_value_row);
  } else {
    copy_values(params, first_value_row);
  }
  cp_async_commit();
  cp_async_wait<0>();  // a thread's copies must not outlive it
}
