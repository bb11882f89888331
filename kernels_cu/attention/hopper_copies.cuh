// How one warp of the Hopper kernel brings rows into shared memory.
//
// Where all of its keys in a tile exist, in runs of BOX_KEYS, the copy engine moves them. Otherwise
// the lanes gather rows with cp_async, and put zeros for missing ones: a weight of zero would not
// cancel a NaN in an unused slot.
#pragma once

#include "attention/hopper_layout.cuh"
#include "common/codes.cuh"
#include "common/ptx/async_copy.cuh"
#include "common/ptx/mma.cuh"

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

// One tile of keys of one KV head.
struct KeyTile {
  Request request;
  Span readable;
  uint32_t layer;
  uint32_t kv_head;
  int first_key;
};

// Copies KEYS rows of a tile of k or v, from `first_row` on.
template <int KEYS>
struct TileCopier {
  const Problem& p;
  const Rows<const Cached>& array;
  const TensorMap& map;
  int first_row;

  // Fills the ring's next buffer.
  template <typename Tile, int STAGES>
  __device__ void copy(const KeyTile& keys, Tile (&ring)[STAGES], Pipeline<STAGES>& pipeline,
                       Slot<STAGES> slot) const {
    copy(keys, ring[slot.stage], [&]() -> Mbarrier& { return pipeline.acquire(slot); });
  }

  // `acquire` waits for the buffer, after the table is read, and gives the barrier to report on.
  template <typename Tile, typename Acquire>
  __device__ void copy(const KeyTile& keys, Tile& tile, Acquire acquire) const {
    const int first_key = keys.first_key + first_row;
    if (BOX_KEYS > 0 && keys.readable.covers({first_key, first_key + KEYS})) {
      copy_boxes(keys, first_key, tile, acquire);
    } else {
      gather(keys, first_key, tile, acquire);
    }
  }

  template <typename Tile, typename Acquire>
  __device__ void copy_boxes(const KeyTile& keys, int first_key, Tile& tile,
                             Acquire acquire) const {
    constexpr int BOXES = KEYS / (BOX_KEYS > 0 ? BOX_KEYS : KEYS);
    constexpr int PANEL_COLUMNS = PANEL_BYTES / sizeof(Cached);
    const int key = first_key + min(lane_index(), BOXES - 1) * BOX_KEYS;
    const KeyPlace place = p.place(keys.request, key, p.table_entry(keys.request, key));
    Mbarrier& filled = acquire();
    if (elect_one()) filled.arrive_expecting(KEYS * PANEL_BYTES * tile.COUNT);
#pragma unroll
    for (int box = 0; box < BOXES; ++box) {
      // Packed requests all lie in the one page.
      const int page = __shfl_sync(FULL_WARP, array.strides[1] ? place.page : 0, box);
      const int slot = __shfl_sync(FULL_WARP, place.slot, box);
      uint8_t* rows = tile.bytes + (first_row + box * BOX_KEYS) * PANEL_BYTES;
      if (elect_one()) {
#pragma unroll
        for (int panel = 0; panel < tile.COUNT; ++panel) {
          const int at[] = {int(keys.layer), page, slot, int(keys.kv_head), panel * PANEL_COLUMNS};
          tma_load(rows + panel * tile.STRIDE, map, at, filled);
        }
      }
      __syncwarp();
    }
  }

  template <typename Tile, typename Acquire>
  __device__ void gather(const KeyTile& keys, int first_key, Tile& tile, Acquire acquire) const {
    constexpr int RUN_KEYS = KEYS % WARP_SIZE == 0 ? WARP_SIZE : WARP_SIZE / 2;
    int entries[KEYS / RUN_KEYS];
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
      const Cached* row = array.row(keys.layer, at.page, at.slot, keys.kv_head);
      gather_rows<RUN_KEYS>(tile, first_row + run * RUN_KEYS,
                            keys.readable.has(key) ? row : nullptr);
    }
    filled.hold_for_cp_async();
    __syncwarp();
    if (lane_index() == 0) filled.arrive();
  }
};

// Turns the FP8 values of a warp's keys from rows into columns.
//
// A lane's weights are for keys 2t, 2t + 1, 8 + 2t and 9 + 2t of every 16, where wgmma expects 4t
// to 4t + 3. Storing the values' keys in that order saves moving the weights between lanes.
__device__ inline void transpose_values(ValueOperand& to, const ValuePanels* ring, int stage,
                                        int first_key) {
  constexpr int IN_FLIGHT = 4;  // loads; 2 and 6 are within 1% on an H100
  constexpr int RUNS = VALUE_WARP_KEYS / WARP_SIZE, COUNT = RUNS * VALUE_COLUMNS / CHUNK_BYTES;
  // A lane gets two columns. Half the lanes store the odd one first, against bank conflicts.
  const int lane = lane_index(), column = lane % 8 * 2 + (lane / 4 + lane / 8) % 2;
  const uint32_t first_bytes = lane < 16 ? 0x6420 : 0x7531, second_bytes = first_bytes ^ 0x1111;
  // With the stage in it, the compiler does not keep an address for every chunk in a register.
  const uint32_t row = stage * sizeof(ValuePanels) + swizzled_offset(first_key + lane, 0);
  uint32_t pairs[COUNT][4];
#pragma unroll
  for (int ahead = 0; ahead < COUNT + IN_FLIGHT; ++ahead) {
    if (const int i = ahead - IN_FLIGHT; i >= 0) {
      uint32_t quads[4];
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        const uint32_t* halves = pairs[i] + m / 2 * 2;
        quads[m] = __byte_perm(halves[0], halves[1], m % 2 ? second_bytes : first_bytes);
      }
      const int key = first_key + i % RUNS * WARP_SIZE + lane / 16 * 16;
      stmatrix(to.at(column, key) + i / RUNS * CHUNK_BYTES * PANEL_BYTES, quads);
    }
    if (ahead < COUNT) {
      const uint8_t* chunk = ring->bytes + (row ^ ahead / RUNS * CHUNK_BYTES);
      ldmatrix_transposed(pairs[ahead], chunk + ahead % RUNS * WARP_SIZE * PANEL_BYTES);
    }
  }
}

// The first panels of a tile of 16-bit rows, as they hold the rows' 8-bit codes.
template <int ROW_BYTES>
__device__ auto& codes_of(Panels<TILE_KEYS, ROW_BYTES>& tile) {
  return reinterpret_cast<Panels<TILE_KEYS, ROW_BYTES / 2>&>(tile);
}

// Widens the codes of a warp's keys in place, eight rows at a time. Eight lanes take a row, and
// each makes a chunk of every panel. Half a warp has rows four apart, which lie in different banks.
template <typename As, typename Code, int ROW_BYTES>
__device__ void widen_rows(Panels<TILE_KEYS, ROW_BYTES>& tile, int first_key) {
  using Tile = Panels<TILE_KEYS, ROW_BYTES>;
  constexpr int CHUNKS = 2 * Tile::COUNT;
  const int lane = lane_index(), first_row = lane / 8 % 2 * 4 + lane / 16;
  const auto row = [&](int i) { return first_row + i % 2 * 2; };
  const auto byte = [&](int i) { return i / 2 * PANEL_BYTES + lane % 8 * CHUNK_BYTES; };
#pragma unroll 2
  for (int key = first_key; key < first_key + VALUE_WARP_KEYS; key += 8) {
    Vector<uint32_t, 2> codes[CHUNKS];
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) {
      codes[i].words[0] = load_word<uint2>(tile.at(row(i), byte(i) / 2) + key * PANEL_BYTES);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) {
      store_word(tile.at(row(i), byte(i)) + key * PANEL_BYTES, widen_eight<As, Code>(codes[i]));
    }
  }
}
