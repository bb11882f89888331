// Brings the portable kernel's queries and keys into shared memory.
//
// The STAGES buffers are refilled in one of three ways:
//   - As soon as all warps have left one. That keeps the most bytes in flight, for decodes.
//   - With REFILLS_LATE, when the next has arrived, which saves a barrier in each step.
//   - With a single stage, its values during q k^T and its keys during the second product.
//
// Constants: KEYS_ADJOIN (no run of RUN_KEYS crosses a page's end), REFILLS_LATE.
#pragma once

#include "attention/layout.cuh"
#include "attention/packed_rows.cuh"
#include "attention/schedule.cuh"

// Such copies go on past the last tile. Without a branch, finding their addresses overlaps other
// work (H200, a causal 1 x 8192: 1426 us against 1545).
constexpr bool COPIES_PAST_END = STAGES == 1 || REFILLS_LATE;
constexpr int FIRST_COPIES = STAGES > 1 && REFILLS_LATE ? STAGES - 1 : STAGES;  // of tiles
static_assert(STAGES > 1 || !(HAS_LATENT || HAS_KEY_SCALES || IS_NVFP4));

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

// Copies a piece's key tiles in order. Each lane finds one key, reading the table a tile ahead.
// Lanes that copy other keys count on from theirs if KEYS_ADJOIN, and else are handed addresses.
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

  // Commits FIRST_COPIES groups of copies.
  __device__ void start(Inputs& inputs) {
#pragma unroll 1
    for (int stage = 0; stage < FIRST_COPIES; ++stage) {
      copy_next<STAGES == 1 ? KEYS : BOTH>(inputs, stage);
    }
  }

  // Each warp calls this, `wait_for_values` and `release` for every tile.
  __device__ void wait_for_keys(Inputs& inputs, int stage) {
    cp_async_wait<FIRST_COPIES - 1>();
    if constexpr (HAS_PACKED_ROWS) {
#pragma unroll 1
      for (int first = 0; first < RUN_KEYS; first += PASS_ROWS)
        widen_packed_row(inputs.stages[stage].v, row_of(first + first_finder()));
    }
    sync_stage();
    if constexpr (STAGES == 1) {
      copy_next<VALUES>(inputs, stage);
    } else if constexpr (REFILLS_LATE) {
      copy_next<BOTH>(inputs, (stage + STAGES - 1) % STAGES);
    }
  }

  __device__ void wait_for_values(Inputs& inputs) {
    if (STAGES > 1) return;
    cp_async_wait<0>();
    sync_stage();
    copy_next<KEYS>(inputs, 0);
  }

  __device__ void release(Inputs& inputs, int stage) {
    if (STAGES == 1 || REFILLS_LATE) return;
    sync_stage();
    copy_next<BOTH>(inputs, stage);
  }

 protected:
  enum Sides { KEYS = 1, VALUES = 2, BOTH = KEYS | VALUES };

  // A warp copies one run of keys, or each half of it does, in passes of PASS_ROWS.
  static constexpr int RUN_KEYS = KEYS_ADJOIN && COPIED_KEYS > FRAGMENT ? FRAGMENT : COPIED_KEYS;
  static constexpr int RUN_LANES = WARP_SIZE * RUN_KEYS / COPIED_KEYS;
  static constexpr int ROW_THREADS = HAS_HALF_LINES ? LINE_CHUNKS / 2 : LINE_CHUNKS;
  static constexpr int PASS_ROWS = RUN_LANES / ROW_THREADS;
  static_assert(COPIED_KEYS <= WARP_SIZE && RUN_KEYS % PASS_ROWS == 0);

  // In a tile, of the key that a lane of this warp finds.
  __device__ static uint32_t row_of(uint32_t lane) {
    return threadIdx.x / WARP_SIZE * COPIED_KEYS + lane % COPIED_KEYS;
  }

  // The lanes that find the first key of this lane's run, and the first that it helps to copy.
  __device__ static uint32_t run_finder() { return threadIdx.x % WARP_SIZE / RUN_LANES * RUN_KEYS; }
  __device__ static uint32_t first_finder() {
    return run_finder() + threadIdx.x % RUN_LANES / ROW_THREADS;
  }

  __device__ void advance() {
    first_key += TILE_KEYS;
    read_table();
  }

  template <Sides SIDES>
  __device__ void copy_tile(Inputs& inputs, int stage) const {
    const KeyPlace at = p.place(request, looked_up().begin, entry);
    const auto source = [&](auto& array, uint32_t finder) {
      return array.row(layer, at.page, at.slot + (KEYS_ADJOIN ? finder % RUN_KEYS : 0), kv_head);
    };
    const uint32_t lane = lane_index(), own_row = row_of(lane);
    const bool is_wanted = keys.has(first_key + own_row), is_read = is_wanted && at.exists();
    if (IS_PAGED && SIDES & KEYS) note_holes(inputs, stage, is_wanted && !is_read);
    if (HAS_KEY_SCALES && lane < COPIED_KEYS) {
      cp_async<4>(&inputs.k_scales[stage][own_row], source(p.k_scales, lane), is_read);
      cp_async<4>(&inputs.v_scales[stage][own_row], source(p.v_scales, lane), is_read);
    }
    if (IS_NVFP4 && lane < COPIED_KEYS) {
      inputs.k_groups[stage].copy<HEAD_DIM>(own_row, source(groups.k.scales, lane), is_read);
      inputs.v_groups[stage].copy<VALUE_DIM>(own_row, source(groups.v.scales, lane), is_read);
    }
    const uint32_t lanes_read = __ballot_sync(FULL_WARP, is_read) >> first_finder();
    auto& [k, v] = inputs.stages[stage];
    if constexpr (SIDES & KEYS)
      copy_rows<HEAD_DIM, HEAD_PARTS>(k, source(p.k, first_finder()), p.k.strides[2], lanes_read);
    if constexpr (SIDES & VALUES) {
      copy_rows<VALUE_DIM, 1, HAS_PACKED_ROWS>(v, source(p.v, first_finder()), p.v.strides[2],
                                               lanes_read);
    }
  }

  const Problem& p;
  const KeyAndValueGroups& groups;
  const Request& request;
  const uint32_t layer;
  const uint32_t kv_head;
  const Span keys;
  int first_key;
  PageNumber entry;

 private:
  // Always commits one group of copies. Past the end it is empty, or writes zeros.
  template <Sides SIDES>
  __device__ void copy_next(Inputs& inputs, int stage) {
    if (COPIES_PAST_END || first_key < keys.end) {
      copy_tile<SIDES>(inputs, stage);
      if (SIDES & VALUES) advance();
    }
    cp_async_commit();
  }

  // The keys for which this lane's `entry` stands.
  __device__ Span looked_up() const {
    const int key = first_key + row_of(KEYS_ADJOIN ? run_finder() : threadIdx.x);
    return {key, key + (KEYS_ADJOIN ? RUN_KEYS : 1)};
  }

  __device__ void read_table() {
    const Span own = looked_up();
    const bool is_wanted = own.begin < keys.end && keys.begin < own.end;
    entry = is_wanted || !IS_PAGED ? p.table_entry(request, own.begin, kv_head) : 0;
  }

  // Of keys or values. `own` is the row that this lane has found, and the next lies `stride` on.
  template <int WIDTH, int PARTS, bool IS_PACKED = false, typename Tile>
  __device__ static void copy_rows(Tile& tile, const Cached* own, int64_t stride,
                                   uint32_t lanes_read) {
    constexpr int STEP = ROW_THREADS * Tile::CHUNK, ELEMENTS = Tile::ROW_BYTES / sizeof(Cached);
    constexpr bool FILLS_STEPS =
        KV_VECTOR == Tile::CHUNK && ELEMENTS % STEP == 0 && WIDTH == ELEMENTS * PACKING<Cached>;
    const uint32_t chunk = threadIdx.x % ROW_THREADS;
    const auto part = part_of<STEP * PACKING<Cached>>(tile, row_of(0), 0);
#pragma unroll
    for (int first = 0; first < RUN_KEYS; first += PASS_ROWS) {
      const uint32_t finder = first + first_finder();
      const bool is_read = lanes_read & 1u << first;
      const Cached* row = KEYS_ADJOIN ? own + first * stride : from_lane(own, finder);
      if constexpr (IS_PACKED) {
        copy_packed_row(tile, row_of(finder), row, is_read);
      } else if constexpr (FILLS_STEPS) {
        const Cached* from = computed_once(row + chunk * Tile::CHUNK);
#pragma unroll
        for (int i = 0; i < ELEMENTS; i += STEP) {
          Cached* to =
              part.at(first_finder() + first % 8, chunk, first / 8 * 8, i * PACKING<Cached>);
          IS_DECODE ? cp_async_streaming(to, from + i, is_read) : cp_async(to, from + i, is_read);
        }
      } else {
        copy_row<WIDTH, KV_VECTOR, IS_DECODE, PARTS>(tile, row_of(finder), row, is_read);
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
  loader.start(inputs);
}
