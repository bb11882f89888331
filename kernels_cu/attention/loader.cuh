// Brings the portable kernel's queries and keys into shared memory.
#pragma once

#include "attention/layout.cuh"
#include "attention/packed_rows.cuh"
#include "attention/schedule.cuh"

// The keys that a piece may read.
__device__ Span keys_of(const Problem& p, const Piece& piece) {
  const Span in_tiles = {piece.key_tiles.begin * TILE_KEYS, piece.key_tiles.end * TILE_KEYS};
  return p.keys_of_any(piece.request, p.tokens_of(piece.tile)) & in_tiles;
}

// Among the threads that share keys. Where all warps divide the keys, each copies just its own.
__device__ void sync_stage() {
  if constexpr (QUERY_WARPS == 1 && VALUE_WARPS == 1) {
    __syncwarp();
  } else {
    __syncthreads();
  }
}

// Copies a piece's key tiles in order. Each lane finds one key, reading the table a tile ahead,
// and hands its addresses to the lanes that copy it.
class KeyLoader {
 public:
  __device__ KeyLoader(const Problem& p, const KeyAndValueGroups& groups, const Piece& piece,
                       uint32_t kv_head)
      : p(p),
        groups(groups),
        request(piece.request),
        layer(p.layer()),
        kv_head(kv_head),
        keys(keys_of(p, piece)) {
    first_key = piece.key_tiles.begin * TILE_KEYS;
    read_table();
  }

  // Always commits one group of copies, an empty one past the end.
  __device__ void copy_next(Inputs& inputs, int stage) {
    if (first_key < keys.end) {
      copy_tile(inputs, stage);
      first_key += TILE_KEYS;
      read_table();
    }
    cp_async_commit();
  }

  // Each warp calls this and `replace_oldest` for every tile.
  __device__ static void wait_for_oldest(Inputs& inputs, int stage) {
    cp_async_wait<STAGES - 1>();
    if constexpr (HAS_PACKED_ROWS) {
#pragma unroll 1
      for (int first = 0; first < COPIED_KEYS; first += PASS_ROWS)
        widen_packed_row(inputs.stages[stage].v, row_of(first + lane_index() / LINE_CHUNKS));
    }
    sync_stage();
  }

  __device__ void replace_oldest(Inputs& inputs, int stage) {
    sync_stage();
    copy_next(inputs, stage);
  }

 protected:
  static constexpr int PASS_ROWS = WARP_SIZE / LINE_CHUNKS;
  static_assert(COPIED_KEYS <= WARP_SIZE && COPIED_KEYS % PASS_ROWS == 0);

  __device__ static uint32_t row_of(uint32_t lane) {
    return threadIdx.x / WARP_SIZE * COPIED_KEYS + lane % COPIED_KEYS;
  }

  __device__ void read_table() {
    const int key = first_key + row_of(threadIdx.x);
    entry = keys.has(key) ? p.table_entry(request, key, kv_head) : 0;
  }

  __device__ void copy_tile(Inputs& inputs, int stage) const {
    const int own_row = row_of(threadIdx.x), key = first_key + own_row;
    const KeyPlace at = p.place(request, key, entry);
    const auto source = [&](auto& array) { return array.row(layer, at.page, at.slot, kv_head); };
    const bool is_read = keys.has(key) && at.exists();
    if (IS_PAGED) note_holes(inputs, stage, keys.has(key) && !at.exists());
    if (HAS_KEY_SCALES && lane_index() < COPIED_KEYS) {
      cp_async<4>(&inputs.k_scales[stage][own_row], source(p.k_scales), is_read);
      cp_async<4>(&inputs.v_scales[stage][own_row], source(p.v_scales), is_read);
    }
    if (IS_NVFP4 && lane_index() < COPIED_KEYS) {
      inputs.k_groups[stage].copy<HEAD_DIM>(own_row, source(groups.k.scales), is_read);
      inputs.v_groups[stage].copy<VALUE_DIM>(own_row, source(groups.v.scales), is_read);
    }
    const uint32_t lanes_read = __ballot_sync(FULL_WARP, is_read) >> lane_index() / LINE_CHUNKS;
    auto& [k_tile, v_tile] = inputs.stages[stage];
    const Cached *k = source(p.k), *v = source(p.v);
#pragma unroll
    for (int first = 0; first < COPIED_KEYS; first += PASS_ROWS) {
      const uint32_t finder = first + threadIdx.x % WARP_SIZE / LINE_CHUNKS, row = row_of(finder);
      const bool is_wanted = lanes_read & 1u << first;
      copy_row<HEAD_DIM, KV_VECTOR, IS_DECODE, HEAD_PARTS>(k_tile, row, from_lane(k, finder),
                                                           is_wanted);
      if constexpr (HAS_PACKED_ROWS) {
        copy_packed_row(v_tile, row, from_lane(v, finder), is_wanted);
      } else {
        copy_row<VALUE_DIM, KV_VECTOR, IS_DECODE>(v_tile, row, from_lane(v, finder), is_wanted);
      }
    }
  }

  __device__ static void note_holes(Inputs& inputs, int stage, bool is_hole) {
    constexpr uint32_t WORDS = WARP_KEYS / COPIED_KEYS;
    const uint32_t warp = threadIdx.x / WARP_SIZE, holes = __ballot_sync(FULL_WARP, is_hole);
    if (lane_index() == 0) inputs.holes[stage][warp / WORDS].words[warp % WORDS] = holes;
  }

  __device__ static const Cached* from_lane(const Cached* address, int lane) {
    return reinterpret_cast<const Cached*>(__shfl_sync(FULL_WARP, uint64_t(address), lane));
  }

  const Problem& p;
  const KeyAndValueGroups& groups;
  const Request& request;
  const uint32_t layer;
  const uint32_t kv_head;
  const Span keys;
  int first_key;
  PageNumber entry;
};

// Starts copying a tile's queries. They join the next group of copies.
template <int WIDTH, int PARTS = 1, typename Tile>
__device__ void copy_queries(Tile& to, const Rows<const Query>& queries, const Problem& p,
                             const QueryTile& tile, int kv_head) {
  for (int row = threadIdx.x / LINE_CHUNKS; row < TILE_ROWS; row += THREADS / LINE_CHUNKS) {
    const Query* source = p.output.place(tile, kv_head, row).in(queries);
    if constexpr (MULTIPLIES_FP8 && is_same<typename Tile::Element, Query>) {
      copy_row<WIDTH, Q_VECTOR>(to, row, source, row < tile.num_rows);
    } else if constexpr (WIDENS) {
      copy_row_as_widened<WIDTH, Q_VECTOR, PARTS>(to, row, source, row < tile.num_rows);
    } else {
      copy_row<WIDTH, Q_VECTOR, false, PARTS>(to, row, reinterpret_cast<const T*>(source),
                                              row < tile.num_rows);
    }
  }
}

// A group of copies for the queries, then one for each stage of keys.
template <typename Loader>
__device__ __forceinline__ void start_copies(Inputs& inputs, Loader& loader, const Problem& p,
                                             const QueryTile& tile, int kv_head) {
  if constexpr (MULTIPLIES_FP8) {
    copy_queries<HEAD_DIM>(inputs.q_codes, p.q, p, tile, kv_head);
  } else {
    copy_queries<HEAD_DIM, HEAD_PARTS>(inputs.q, p.q, p, tile, kv_head);
  }
  if constexpr (HAS_LATENT) copy_queries<VALUE_DIM>(inputs.latent_q, p.latent_q, p, tile, kv_head);
  cp_async_commit();
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) loader.copy_next(inputs, stage);
}
