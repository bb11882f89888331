// Prefill on attend.cuh and mma.sync, fed by TMA. For the cards that have TMA but no wgmma.
//
// A block takes a whole tile of 128 rows. Each of its eight warps brings eight keys of every tile
// of keys: as boxes if it may read them all, and else with cp.async, which puts zeros for the rest.
// The warps meet only on the ring's mbarriers.
//
// Constants: those of attention/attend.cuh.

#include "attention/attend.cuh"
#include "attention/padding.cuh"
#include "common/pipeline.cuh"
#include "common/ptx/sync.cuh"
#include "common/ptx/tma.cuh"

static_assert(USES_TMA && COPIED_KEYS == 8 && !HAS_KEY_SCALES && !HAS_RUNS && !HAS_ROPE);

struct Params {
  TensorMap k;  // in boxes of COPIED_KEYS keys by a line
  TensorMap v;
  Problem problem;
  KeyAndValueGroups groups;
};

struct Shared {
  Buffers buffers;
  Pipeline<STAGES> pipeline;
};

class BoxLoader : KeyLoader {
 public:
  __device__ BoxLoader(const Problem& p, const KeyAndValueGroups& groups, const Piece& piece,
                       int kv_head, const Params& params)
      : KeyLoader(p, groups, piece, kv_head), params(params), tiles_left(piece.key_tiles.size()) {}

  // Commits a group of copies too, by which `prepare_queries` counts.
  __device__ void copy_next(Inputs& inputs, int) {
    if (tiles_left > 0) {
      load_tile(inputs, pipeline().acquire(loaded));
      loaded.advance();
      --tiles_left;
      first_key += TILE_KEYS;
      read_table();
    }
    cp_async_commit();
  }

  __device__ void wait_for_oldest(Inputs&, int) { pipeline().wait_filled(read); }

  // With stages to spare, it refills the one before, which the other warps have left by now.
  __device__ void replace_oldest(Inputs& inputs, int stage) {
    __syncwarp();
    if (lane_index() == 0) pipeline().release(read);
    if (STAGES == 2 || read.stage != loaded.stage) copy_next(inputs, stage);
    read.advance();
  }

 private:
  __device__ static Pipeline<STAGES>& pipeline() { return shared_memory<Shared>().pipeline; }

  __device__ void load_tile(Inputs& inputs, Mbarrier& landed) {
    const int key = first_key + row_of(threadIdx.x);
    const KeyPlace at = p.place(request, key, entry);
    if (__any_sync(FULL_WARP, !(keys.has(key) && at.exists()))) {
      copy_tile(inputs, loaded.stage);
      landed.hold_for_cp_async();
      __syncwarp();
      if (lane_index() == 0) landed.arrive();
    } else {
      if (IS_PAGED) note_holes(inputs, loaded.stage, false);
      if (lane_index() == 0) {
        fence_async_shared();  // cp.async may have filled these rows last
        landed.arrive_expecting(sizeof(Stage) / TILE_KEYS * COPIED_KEYS);
        load_boxes(inputs.stages[loaded.stage].k, params.k, at, landed);
        load_boxes(inputs.stages[loaded.stage].v, params.v, at, landed);
      }
    }
    __syncwarp();
  }

  template <typename Tile>
  __device__ void load_boxes(Tile& tile, const TensorMap& map, KeyPlace at,
                             Mbarrier& landed) const {
    const int page = min(int(at.page), p.num_pages - 1);  // packed requests share one
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; ++panel) {
      const int column = panel * LINE_BYTES / sizeof(Cached);
      tma_load(tile.at(row_of(0), column), map,
               {int(layer), page, int(at.slot), int(kv_head), column}, landed);
    }
  }

  const Params& params;
  int tiles_left;
  Slot<STAGES> loaded = {}, read = {};
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_tma(const __grid_constant__ Params params) {
  const Problem& p = params.problem;
  const int kv_head = blockIdx.x % p.num_kv_heads;
  const int number = (gridDim.x - 1 - blockIdx.x) / p.num_kv_heads;
  Buffers& buffers = shared_memory<Shared>().buffers;
  if (threadIdx.x == 0) {
    prefetch_tensor_map(params.k);
    prefetch_tensor_map(params.v);
    shared_memory<Shared>().pipeline.init(QUERY_WARPS, QUERY_WARPS);
  }
  __syncthreads();
  release_next_kernel();
  wait_for_prior_kernel();

  visit_whole_tile<TILE_ROWS, TILE_KEYS>(p, number, [&](const Piece& piece) {
    attend<BoxLoader>(buffers, p, params.groups, piece, kv_head, nullptr, params);
    for_each_run(piece.tile.num_rows, [&](int row, int column) {
      const RowPlace place = p.output.place(piece.tile, kv_head, row);
      p.output.write(place, column, merge_key_warps(buffers.results, row, column));
    });
  });
  write_padding<QUERY_WARPS>(p, threadIdx.x / WARP_SIZE);
}
