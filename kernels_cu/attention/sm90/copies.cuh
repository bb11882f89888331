// How one warp of the Hopper kernel brings rows into shared memory.
//
// Where all of its keys in a tile exist, in runs of BOX_KEYS, TMA moves them. Otherwise
// the lanes gather rows with cp_async, and put zeros for missing ones: a weight of zero would not
// cancel a NaN in an unused slot. Either way every lane arrives once on the buffer's barrier.
#pragma once

#include "attention/sm90/layout.cuh"
#include "common/ptx/async_copy.cuh"

// Copies the row that each of the first ROWS lanes points at, or zeros for a null pointer. Eight
// lanes copy a row together. They get its address through shared memory, four at a time, because
// ptxas would wait for shuffles one by one.
template <int ROWS, int TILE, int ROW_BYTES>
__device__ void gather_rows(Panels<TILE, ROW_BYTES>& tile, int first_row, const void* own_row) {
  constexpr int BATCH = 4, PASS_ROWS = WARP_SIZE / LINE_CHUNKS * BATCH;
  const int row = lane_index() / LINE_CHUNKS * BATCH,
            byte = lane_index() % LINE_CHUNKS * CHUNK_BYTES;
  uint64_t* sources = shared_memory<Shared>().gathered_rows + threadIdx.x - lane_index();
  __syncwarp();
  sources[lane_index()] = uint64_t(own_row);
  __syncwarp();
#pragma unroll 1
  for (int first = 0; first < ROWS; first += PASS_ROWS) {
    const auto batch = load<BATCH>(sources + first + row);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      uint8_t* chunk = tile.at(row + i, byte) + (first_row + first) * LINE_BYTES;
#pragma unroll
      for (int start = 0; start < ROW_BYTES; start += LINE_BYTES) {
        const bool is_read = batch[i] != 0 && start + byte < ROW_BYTES;
        cp_async(chunk + tile.along_row(start), reinterpret_cast<uint8_t*>(batch[i]) + start + byte,
                 is_read);
      }
    }
  }
}

// One tile of keys of one KV head.
struct KeyTile {
  Request request;
  Span readable;
  uint32_t layer;
  uint32_t kv_head;
  int first_key;
};

// Copies KEYS rows of a tile of k or v, from `first_row` on. The copier of k NOTES_HOLES.
template <int KEYS, bool NOTES_HOLES = false>
struct TileCopier {
  static constexpr int BOXES = KEYS / (BOX_KEYS > 0 ? BOX_KEYS : KEYS);

  const Problem& p;
  const Rows<const Cached>& array;
  const TensorMap& map;
  int first_row;

  // Fills the ring's next buffer, for which it waits only after the table is read.
  template <typename Tile, int STAGES>
  __device__ void copy(const KeyTile& keys, Tile (&ring)[STAGES], Pipeline<STAGES>& pipeline,
                       Slot<STAGES> slot, TileHoles* holes = nullptr) const {
    const auto acquire = [&]() -> Mbarrier& { return pipeline.acquire(slot); };
    Tile& tile = ring[slot.stage];
    const int first_key = keys.first_key + first_row;
    if (BOX_KEYS > 0 && keys.readable.covers({first_key, first_key + KEYS})) {
      const int key = first_key + min(lane_index(), BOXES - 1) * BOX_KEYS;
      const KeyPlace box = p.place(keys.request, key, p.table_entry(keys.request, key));
      if (!IS_PAGED || __all_sync(FULL_WARP, box.exists())) {
        return copy_boxes(keys, box, tile, acquire(), holes);
      }
    }
    gather(keys, first_key, tile, acquire, holes);
  }

  // Each of the first BOXES lanes has the place of one.
  template <typename Tile>
  __device__ void copy_boxes(const KeyTile& keys, KeyPlace place, Tile& tile, Mbarrier& filled,
                             TileHoles* holes) const {
    constexpr int PANEL_COLUMNS = LINE_BYTES / sizeof(Cached);
    if (NOTES_HOLES && lane_index() < holes->WORDS) holes->words[lane_index()] = 0;
    filled.arrive_expecting(KEYS * LINE_BYTES * tile.PANELS / WARP_SIZE);
#pragma unroll
    for (int box = 0; box < BOXES; ++box) {
      // Packed requests all lie in the one page.
      const int page = __shfl_sync(FULL_WARP, array.strides[1] ? place.page : 0, box);
      const int slot = __shfl_sync(FULL_WARP, place.slot, box);
      uint8_t* rows = tile.data + (first_row + box * BOX_KEYS) * LINE_BYTES;
      if (elect_one()) {
#pragma unroll
        for (int panel = 0; panel < tile.PANELS; ++panel) {
          const int at[] = {int(keys.layer), page, slot, int(keys.kv_head), panel * PANEL_COLUMNS};
          tma_load(rows + panel * tile.PANEL_BYTES, map, at, filled);
        }
      }
      __syncwarp();
    }
  }

  template <typename Tile, typename Acquire>
  __device__ void gather(const KeyTile& keys, int first_key, Tile& tile, Acquire acquire,
                         TileHoles* holes) const {
    constexpr int RUN_KEYS = GATHERED_KEYS<KEYS>;
    PageNumber entries[KEYS / RUN_KEYS];
#pragma unroll
    for (int run = 0; run < KEYS / RUN_KEYS; ++run) {
      const int key = first_key + run * RUN_KEYS + lane_index();
      entries[run] = keys.readable.has(key) ? p.table_entry(keys.request, key) : 0;
    }
    Mbarrier& filled = acquire();
#pragma unroll
    for (int run = 0; run < KEYS / RUN_KEYS; ++run) {
      const int key = first_key + run * RUN_KEYS + lane_index();
      const KeyPlace at = p.place(keys.request, key, entries[run]);
      if constexpr (NOTES_HOLES) {
        const uint32_t word = __ballot_sync(FULL_WARP, !at.exists());
        if (lane_index() == 0) holes->words[run] = word;
      }
      const Cached* row = array.row(keys.layer, at.page, at.slot, keys.kv_head);
      gather_rows<RUN_KEYS>(tile, first_row + run * RUN_KEYS,
                            keys.readable.has(key) && at.exists() ? row : nullptr);
    }
    if (!NOTES_HOLES) return filled.arrive_after_cp_async();
    filled.hold_for_cp_async();
    filled.arrive();  // publishes the holes
  }
};

// Calls `copy(row, source, is_read)` for each key of a tile, where `source(scales)` finds the
// key's.
template <typename Copy>
__device__ void for_each_key(const Problem& p, const KeyTile& keys, Copy copy) {
#pragma unroll 1
  for (int row = lane_index(); row < TILE_KEYS; row += WARP_SIZE) {
    const int key = keys.first_key + row;
    const bool is_wanted = keys.readable.has(key);
    const KeyPlace at =
        p.place(keys.request, key, is_wanted ? p.table_entry(keys.request, key) : 0);
    const auto source = [&](auto& scales) {
      return scales.row(keys.layer, at.page, at.slot, keys.kv_head);
    };
    copy(row, source, is_wanted && at.exists());
  }
}

// Keys that may not be read get scales of 0.
__device__ inline void copy_scales(KeyNotes& to, const Problem& p, const KeyTile& keys,
                                   Mbarrier& filled) {
  for_each_key(p, keys, [&](int row, auto source, bool is_read) {
    cp_async<4>(to.k_scales + row, source(p.k_scales), is_read);
    cp_async<4>(to.v_scales + row, source(p.v_scales), is_read);
  });
  filled.arrive_after_cp_async();
}

// The same for NVFP4. Vectors too short for cp_async are stored at once.
__device__ inline void copy_groups(Unwidened& to, Slot<1> slot, const Params& params,
                                   const KeyTile& keys, Mbarrier& filled) {
  for_each_key(params.problem, keys, [&](int row, auto source, bool is_read) {
    to.k_groups[slot.parity].copy<HEAD_DIM>(row, source(params.groups.k.scales), is_read);
    to.v_groups[slot.parity].copy<VALUE_DIM>(row, source(params.groups.v.scales), is_read);
  });
  filled.hold_for_cp_async();
  filled.arrive();
}
