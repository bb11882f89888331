// Prefill on attend.cuh and mma.sync, fed by TMA. For the cards that have TMA but no wgmma.
//
// A block takes a whole tile of rows. A tile of keys comes in boxes, each of which some of the
// warps share. They take turns to load it if they may read all its keys, and else each copies its
// own with cp.async, which puts zeros for the rest. The warps meet only on the ring's mbarriers.
//
// Constants: those of attention/attend.cuh, and BOX_KEYS.

#include "attention/attend.cuh"
#include "attention/padding.cuh"
#include "common/ptx/sync.cuh"
#include "common/ptx/tma.cuh"

static_assert(USES_TMA && BOX_KEYS % COPIED_KEYS == 0 && KEYS_ADJOIN && !HAS_KEY_SCALES &&
              !HAS_RUNS && !HAS_ROPE);

struct Params {
  TensorMap k;  // in boxes of BOX_KEYS keys by a line
  TensorMap v;
  Problem problem;
  KeyAndValueGroups groups;
};

struct Shared {
  Buffers buffers;
};

// A stage has a slot for its keys and one for its values. If there is one to spare, a load waits
// only for the slot before the last, so that a scheduler's two warps can be a product apart.
constexpr int SLOTS = 2 * STAGES;
constexpr int AHEAD = STAGES > 1 ? SLOTS - 2 : 1;

class BoxLoader : KeyLoader {
 public:
  __device__ BoxLoader(const Problem& p, const KeyAndValueGroups& groups, const Piece& piece,
                       int kv_head, const Params& params)
      : KeyLoader(p, groups, piece, kv_head), params(params), tiles_left(piece.key_tiles.size()) {}

  // Commits groups of copies too, by which `prepare_queries` counts.
  __device__ void start(Inputs& inputs) {
#pragma unroll 1
    for (int slot = 0; slot < AHEAD; slot += 2) {
      load_next<KEYS>(inputs);
      if (AHEAD > 1) load_next<VALUES>(inputs);
    }
    for (int i = 0; i < FIRST_COPIES; ++i) cp_async_commit();
  }

  __device__ void wait_for_keys(Inputs& inputs, int) {
    load_next<AHEAD % 2 ? VALUES : KEYS>(inputs);
    pipeline().wait_filled(read);
  }

  __device__ void wait_for_values(Inputs& inputs) {
    leave_slot();
    load_next<AHEAD % 2 ? KEYS : VALUES>(inputs);
    pipeline().wait_filled(read);
  }

  __device__ void release(Inputs&, int) { leave_slot(); }

 private:
  __device__ static Pipeline<SLOTS>& pipeline() {
    return shared_memory<Shared>().buffers.inputs.pipeline;
  }

  __device__ void leave_slot() {
    __syncwarp();
    if (lane_index() == 0) pipeline().release(read);
    read.advance();
  }

  template <Sides SIDE>
  __device__ void load_next(Inputs& inputs) {
    if (tiles_left == 0) return;
    load_tile<SIDE>(inputs, loaded.stage / 2);
    loaded.advance();
    if (SIDE == VALUES) {
      --tiles_left;
      advance();
    }
  }

  // Every warp arrives, but only one that writes has to wait for the slot.
  template <Sides SIDE>
  __device__ void load_tile(Inputs& inputs, int stage) {
    constexpr uint32_t BOX_WARPS = BOX_KEYS / COPIED_KEYS;
    const uint32_t warp = threadIdx.x / WARP_SIZE, row = warp / BOX_WARPS * BOX_KEYS;
    const int key = first_key + row;
    const KeyPlace at = p.place(request, key, entry);
    Mbarrier& landed = pipeline().filled[loaded.stage];
    auto& [k, v] = inputs.stages[stage];
    if (__builtin_expect(!keys.covers({key, key + BOX_KEYS}) || !at.exists(), false)) {
      pipeline().acquire(loaded);
      copy_tile<SIDE>(inputs, stage);
      has_copied = true;
      landed.hold_for_cp_async();
      __syncwarp();
      if (lane_index() == 0) landed.arrive();
    } else if ((warp + tiles_left) % BOX_WARPS != 0) {
      if (lane_index() == 0) landed.arrive();
    } else if (lane_index() == 0) {
      pipeline().acquire(loaded);
#pragma unroll
      for (int i = 0; IS_PAGED && SIDE == KEYS && i < BOX_WARPS; ++i) {
        inputs.holes[stage][0].words[row / COPIED_KEYS + i] = 0;
      }
      if (has_copied) fence_async_shared();
      landed.arrive_expecting((SIDE == KEYS ? sizeof(k) : sizeof(v)) / TILE_KEYS * BOX_KEYS);
      if (SIDE == KEYS) load_boxes(k, row, params.k, at, landed);
      if (SIDE == VALUES) load_boxes(v, row, params.v, at, landed);
    }
    __syncwarp();
  }

  template <typename Tile>
  __device__ void load_boxes(Tile& tile, int row, const TensorMap& map, KeyPlace at,
                             Mbarrier& landed) const {
    const int page = min(int(at.page), p.num_pages - 1);  // packed requests share one
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; ++panel) {
      const int column = panel * LINE_BYTES / sizeof(Cached);
      tma_load(tile.at(row, column), map, {int(layer), page, int(at.slot), int(kv_head), column},
               landed);
    }
  }

  const Params& params;
  int tiles_left;
  bool has_copied = false;  // with cp.async, into rows that a box may fill next
  Slot<SLOTS> loaded = {}, read = {};
};

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    attention_tma(const __grid_constant__ Params params) {
  const Problem& p = params.problem;
  const int kv_head = blockIdx.x % p.num_kv_heads;
  const int number = (gridDim.x - 1 - blockIdx.x) / p.num_kv_heads;
  Buffers& buffers = shared_memory<Shared>().buffers;
  if (threadIdx.x == 0) {
    prefetch_tensor_map(params.k);
    prefetch_tensor_map(params.v);
    buffers.inputs.pipeline.init(QUERY_WARPS, QUERY_WARPS);
  }
  __syncthreads();
  release_next_kernel();
  wait_for_prior_kernel();

  visit_whole_tile<TILE_ROWS, TILE_KEYS>(p, number, [&](const Piece& piece) {
    WarpResults results =
        attend<BoxLoader>(buffers.inputs, p, params.groups, piece, kv_head, params);
    results.hand_out(buffers.results, piece.tile.num_rows, [&](int row) {
      const RowPlace place = p.output.place(piece.tile, kv_head, row);
      return [&, place](int column, auto& state) { p.output.write(place, column, state); };
    });
  });
  write_padding<QUERY_WARPS>(p, threadIdx.x / WARP_SIZE);
}
