// The first warpgroup of the Hopper MLA kernels. Each warp brings in WARP_KEYS of every tile.
//
// Keys that are missing become zeros: a weight of zero would not cancel a NaN. A piece's queries
// are asked for after its first keys, because their buffer is free later.
#pragma once

#include "common/prefetch.cuh"
#include "mla/sm90/layout.cuh"

// Eight lanes take a row, so a warp needs several passes.
constexpr int PASS_ROWS = WARP_SIZE / LINE_CHUNKS, PASSES = WARP_KEYS / PASS_ROWS;

// Calls `visit(panel, map, corner)` for the boxes that hold the WARP_KEYS keys from this place on.
template <typename Visit>
__device__ void for_each_box(const Params& params, uint32_t layer, KeyPlace at, Visit visit) {
#pragma unroll
  for (int i = 0; i < PANELS; ++i) {
    const int corner[] = {int(layer), int(at.page), int(at.slot), 0, i % LATENT_PANELS * TILE};
    visit(i, i < LATENT_PANELS ? params.v_map : params.k_map, corner);
  }
}

class Producer {
 public:
  __device__ explicit Producer(const Params& params) : params(params), p(params.problem) {}

 protected:
  __device__ int row_of(int pass) const { return pass * PASS_ROWS + lane / LINE_CHUNKS; }
  __device__ int column() const { return lane % LINE_CHUNKS * Panels::Tile::CHUNK; }

  // By LINE_CHUNKS adjacent lanes.
  template <typename Element>
  __device__ void copy_parts(Panels& to, int row, const Element* latent, const Element* rotary,
                             bool is_wanted) const {
#pragma unroll
    for (int i = 0; i < PANELS; ++i) {
      const Element* source = i < LATENT_PANELS ? latent + i * TILE : rotary;
      if constexpr (sizeof(Element) == 2 || KEEPS_CODES) {
        copy_row<TILE, Panels::Tile::CHUNK>(to.panels[i], row, source, is_wanted);
      } else {
        Vector<uint32_t, 2> codes = {};
        if (is_wanted) codes.words[0] = load_word<uint2>(source + column());
        store_word(to.panels[i].at(row, column()), widen_eight<T, Element>(codes));
      }
    }
  }

  __device__ void copy_queries(const QueryTile& tile) {
    Mbarrier& filled = shared.query_pipeline.acquire(query_slot);
#pragma unroll 1
    for (int pass = 0; pass < PASSES; ++pass) {
      const int row = first_row + row_of(pass);
      const RowPlace at = p.output.place(tile, 0, first_block_row() + row);
      const bool exists = first_block_row() + row < tile.num_rows;
      copy_parts(shared.queries, row, at.in(p.latent_q), at.in(p.q), exists);
    }
    sizeof(Query) == 2 || KEEPS_CODES ? filled.arrive_after_cp_async() : filled.arrive();
    query_slot.advance();
  }

  // After `acquire`, by a lane that then arrives.
  __device__ void note_holes(uint32_t holes) {
    shared.holes[key_slot.stage].words[first_row / WARP_KEYS] = holes;
  }

  const Params& params;
  const Problem& p;
  Shared& shared = shared_memory<Shared>();
  const int lane = lane_index();
  const int first_row = warp_index() * WARP_KEYS;
  const uint32_t layer = p.layer();
  Slot<1> query_slot = {};
  Slot<STAGES> key_slot = {};
};

// For keys that stay as they are. Where some are missing, or pages are small, lanes gather rows.
template <typename Element>
class Copier : Producer {
 public:
  using Producer::Producer;

  __device__ __forceinline__ void operator()(const Piece& piece) {
    const Span readable = p.keys_of_any(piece.request, p.tokens_of(piece.tile));
    for (int tile = piece.key_tiles.begin; tile < piece.key_tiles.end; ++tile) {
      const int first_key = tile * TILE + first_row;
      if (HAS_BOXES && readable.covers({first_key, first_key + WARP_KEYS})) {
        copy_boxes(piece.request, first_key);
      } else {
        gather_keys(piece.request, first_key, readable);
      }
      __syncwarp();
      key_slot.advance();
      if (tile == piece.key_tiles.begin) copy_queries(piece.tile);
    }
  }

 private:
  // TMA gives zeros for a page that does not exist.
  __device__ void copy_boxes(const Request& request, int first_key) {
    const KeyPlace at = p.place(request, first_key, p.table_entry(request, first_key));
    Mbarrier& filled = shared.key_pipeline.acquire(key_slot);
    if (!elect_one()) return filled.arrive();
    note_holes(at.exists() ? 0 : FULL_WARP);
    filled.arrive_expecting(PANELS * WARP_KEYS * TILE * sizeof(Element));
    if ((first_row / WARP_KEYS + blockIdx.x) % ROW_PEERS != 0) return;
    // Keys that no other piece will read leave L2 first, which is 2 to 5% faster on an H100.
    const Evict evict = p.num_query_tiles<PIECE_ROWS>(request) == 1 ? Evict::first : Evict::normal;
    for_each_box(params, layer, at, [&](int panel, const TensorMap& map, const auto& corner) {
      void* rows = shared.keys[key_slot.stage].panels[panel].at(first_row, 0);
      if constexpr (ROW_PEERS > 1) {
        tma_multicast(rows, map, corner, filled, (1 << ROW_PEERS) - 1, evict);
      } else {
        tma_load(rows, map, corner, filled, evict);
      }
    });
  }

  __device__ void gather_keys(const Request& request, int first_key, Span readable) {
    const int own_key = first_key + lane % WARP_KEYS;
    const PageNumber own_entry = readable.has(own_key) ? p.table_entry(request, own_key) : 0;
    Mbarrier& filled = shared.key_pipeline.acquire(key_slot);
    const uint32_t holes = __ballot_sync(FULL_WARP, !p.place(request, own_key, own_entry).exists());
    if (lane == 0) note_holes(holes);
#pragma unroll 1
    for (int pass = 0; pass < PASSES; ++pass) {
      const int row = row_of(pass), key = first_key + row;
      const KeyPlace at = p.place(request, key, __shfl_sync(FULL_WARP, own_entry, row));
      const Element *latent = p.v.row(layer, at.page, at.slot),
                    *rotary = p.k.row(layer, at.page, at.slot);
      copy_parts(shared.keys[key_slot.stage], first_row + row, latent, rotary,
                 readable.has(key) && at.exists());
    }
    filled.hold_for_cp_async();
    filled.arrive();  // publishes the holes
  }
};

// A lane's eight channels of each panel, of a row in which the rotary codes follow the latent ones.
template <typename Code>
struct CodeRow {
  static constexpr int BYTES = PANELS * TILE;

  Vector<uint32_t, 2> codes[PANELS];

  // A null row gives zeros.
  __device__ void read(const uint8_t* row, int column) {
    const uint8_t* first = computed_once(row + column);
#pragma unroll
    for (int i = 0; i < PANELS; ++i)
      codes[i].words[0] = row ? load_word<uint2>(first + i * TILE) : uint2{};
  }

  __device__ uint4 widened(int panel) const { return widen_eight<T, Code>(codes[panel]); }
};

// The same of a row of packed_rows.cuh.
struct PackedRow {
  static constexpr int ROTARY_START = VALUE_DIM + sizeof(uint4);
  static constexpr int BYTES = ROTARY_START + HEAD_DIM * sizeof(T);

  uint2 codes[LATENT_PANELS];
  Vector<float, 4> scales;
  uint4 rotary;

  __device__ void read(const uint8_t* row, int column) {
#pragma unroll
    for (int i = 0; i < LATENT_PANELS; ++i)
      codes[i] = row ? load_word<uint2>(row + column + i * TILE) : uint2{};
    scales.words[0] = row ? load_word<uint4>(row + VALUE_DIM) : uint4{};
    if (HEAD_DIM > 0)
      rotary = row ? load_word<uint4>(row + ROTARY_START + column * sizeof(T)) : uint4{};
  }

  __device__ uint4 widened(int panel) const {
    if (panel == LATENT_PANELS) return rotary;
    return dequantize_eight(codes[panel], scales[panel * TILE / PACKED_GROUP]);
  }
};

using WidenedRow = TypeIf<HAS_PACKED_ROWS, PackedRow, CodeRow<Cached>>;

// For 8-bit keys, which widen in registers. Those hold too few to cover memory's latency, but
// enough for L2's, so later tiles are prefetched.
template <typename Row>
class Widener : Producer {
 public:
  using Producer::Producer;

  __device__ __forceinline__ void operator()(const Piece& piece) {
    const Span tiles = piece.key_tiles;
    const Span readable = p.keys_of_any(piece.request, p.tokens_of(piece.tile)) &
                          Span{tiles.begin * TILE, tiles.end * TILE};
    Key key = find(piece.request, tiles.begin, readable);
#pragma unroll
    for (int pass = 0; pass < PASSES_IN_FLIGHT; ++pass) read(key, pass);
    prefetch(key);
    if (tiles.size() > 0) copy_queries(piece.tile);
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      const Key next = find(piece.request, tile + 1, readable);
      Mbarrier& filled = shared.key_pipeline.acquire(key_slot);
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        write(pass);
        read(pass + PASSES_IN_FLIGHT < PASSES ? key : next, (pass + PASSES_IN_FLIGHT) % PASSES);
      }
      if (HAS_KEY_SCALES && lane < WARP_KEYS)
        shared.key_scales[key_slot.stage][first_row + lane] = key.scale;
      const uint32_t holes = __ballot_sync(FULL_WARP, lane < WARP_KEYS && key.codes == nullptr);
      if (lane == 0) note_holes(holes);
      filled.arrive();
      key_slot.advance();
      key = next;
      if (lane >= WARP_KEYS) prefetch(key);
    }
  }

 private:
  static constexpr int PASSES_IN_FLIGHT = 2;

  struct Key {
    const uint8_t* codes;  // null if it is missing
    float scale;
  };

  // The first half of the warp finds its keys of this tile, and the second half those of the next.
  __device__ Key find(const Request& request, int tile, Span readable) const {
    const int key = (tile + lane / WARP_KEYS) * TILE + first_row + lane % WARP_KEYS;
    if (!readable.has(key)) return {};
    const KeyPlace at = p.place(request, key, p.table_entry(request, key));
    if (!at.exists()) return {};
    return {reinterpret_cast<const uint8_t*>(p.v.row(layer, at.page, at.slot)),
            HAS_KEY_SCALES ? load_word<float>(p.v_scales.row(layer, at.page, at.slot)) : 1.0f};
  }

  __device__ static void prefetch(const Key& key) {
    prefetch_row<Row::BYTES>(key.codes, key.codes != nullptr);
  }

  __device__ void read(const Key& key, int pass) {
    const uint64_t row = __shfl_sync(FULL_WARP, uint64_t(key.codes), row_of(pass));
    rows[pass % PASSES_IN_FLIGHT].read(reinterpret_cast<const uint8_t*>(row), column());
  }

  __device__ void write(int pass) const {
#pragma unroll
    for (int i = 0; i < PANELS; ++i) {
      store_word(shared.keys[key_slot.stage].panels[i].at(first_row + row_of(pass), column()),
                 rows[pass % PASSES_IN_FLIGHT].widened(i));
    }
  }

  Row rows[PASSES_IN_FLIGHT];
};
