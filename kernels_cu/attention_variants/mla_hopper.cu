// out = softmax(scores(q k^T + latent_q v^T)) v on wgmma, where k is a token's 64 rotary channels
// and v its 512 latent ones. The pieces are those that schedule.cuh deals out.
//
// 64 rows of results would fill a warpgroup's registers twice, so the three of a block are:
//   producer  copies queries, and tiles of keys through two buffers.
//   scorer    computes the weights, hands them over, and sums the first half of the columns.
//   follower  sums the second half.
// Memory bounds it up to 64 rows a request, and beyond that the scorer's chain of products.
//
// Further constants: SPLITS_KEYS (blocks take equal shares rather than whole tiles), HAS_BOXES
// (pages hold whole runs of WARP_KEYS, which the copy engine can move), CLUSTER (blocks that take
// 64 rows each of one piece, and share its copies of keys).

#include "attention/schedule.cuh"
#include "attention/softmax.cuh"
#include "attention/tiles.cuh"
#include "common/pipeline.cuh"
#include "common/ptx/sync.cuh"
#include "common/ptx/tma.cuh"
#include "common/ptx/wgmma.cuh"

constexpr int TILE = 64;  // rows, keys, and columns of a panel
constexpr int PIECE_ROWS = CLUSTER * TILE;
constexpr int STAGES = 2;
constexpr int SLACK = 8;  // see Softmax
constexpr int LATENT_PANELS = VALUE_DIM / TILE;
constexpr int PANELS = LATENT_PANELS + 1;
constexpr int GROUP_WARPS = WARPGROUP_SIZE / WARP_SIZE;
constexpr int WARP_KEYS = TILE / GROUP_WARPS;
constexpr int HALF = VALUE_DIM / 2;
constexpr int STEPS = TILE / FRAGMENT;  // products that a panel's rows or columns take
constexpr int PRODUCER_REGISTERS = 72, SCORER_REGISTERS = 240, FOLLOWER_REGISTERS = 192;
static_assert(HEAD_DIM == TILE && THREADS == 3 * WARPGROUP_SIZE);

using Panel = SharedTile<T, TILE, TILE>;  // which is swizzled as wgmma wants it
constexpr int ROW_BYTES = sizeof(Panel) / TILE;

// The latent columns, then the rotary ones.
struct Panels {
  alignas(1024) Panel panels[PANELS];

  // By LINE_CHUNKS adjacent threads.
  __device__ void copy_row(int row, const T* latent, const T* rotary, bool is_wanted) {
#pragma unroll
    for (int i = 0; i < PANELS; ++i) {
      const T* source = i < LATENT_PANELS ? latent + i * TILE : rotary;
      panels[i].copy_row<TILE, Panel::CHUNK>(row, source, is_wanted);
    }
  }
};

// From each thread of the scorer to the follower's thread with the same rows.
struct Handover {
  Vector<uint32_t, 4> weights[STEPS][WARPGROUP_SIZE];
  PerRow factors[WARPGROUP_SIZE];  // of the sums so far
};

struct Params {
  TensorMap k_map;
  TensorMap v_map;
  Problem problem;
  Splits splits;
};

struct Shared {
  Panels queries;
  Panels keys[STAGES];
  Handover handover;
  Pipeline<1> query_pipeline;
  Pipeline<STAGES> key_pipeline;
  Pipeline<1> handover_pipeline;
  ShareSearch search;
};

__device__ inline int group_thread() { return threadIdx.x % WARPGROUP_SIZE; }

__device__ inline int first_block_row() { return blockIdx.x % CLUSTER * TILE; }

// Each warp copies WARP_KEYS of every tile. Where some are missing, or the pages are small, its
// lanes gather rows and put zeros for the rest: a weight of zero would not cancel a NaN.
class Producer {
 public:
  __device__ explicit Producer(const Params& params) : params(params), p(params.problem) {}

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
      if (tile == piece.key_tiles.begin) copy_queries(piece.tile);  // whose buffer is free later
    }
  }

 private:
  static constexpr int PASS_ROWS = WARP_SIZE / LINE_CHUNKS, PASSES = WARP_KEYS / PASS_ROWS;

  __device__ int row_of(int pass) const { return pass * PASS_ROWS + lane / LINE_CHUNKS; }

  __device__ void copy_queries(const QueryTile& tile) {
    Mbarrier& filled = shared.query_pipeline.acquire(query_slot);
#pragma unroll 1
    for (int pass = 0; pass < PASSES; ++pass) {
      const int row = first_row + row_of(pass);
      const RowPlace at = p.output.place(tile, 0, first_block_row() + row);
      const bool exists = first_block_row() + row < tile.num_rows;
      shared.queries.copy_row(row, at.in(p.latent_q), at.in(p.q), exists);
    }
    filled.arrive_after_cp_async();
    query_slot.advance();
  }

  __device__ void copy_boxes(const Request& request, int first_key) {
    const KeyPlace at = p.place(request, first_key, p.table_entry(request, first_key));
    Mbarrier& filled = shared.key_pipeline.acquire(key_slot);
    if (!elect_one()) return filled.arrive();
    filled.arrive_expecting(PANELS * WARP_KEYS * ROW_BYTES);
    if ((first_row / WARP_KEYS + blockIdx.x) % CLUSTER != 0) return;
    // Keys that no other piece will read leave L2 first, which is 2 to 5% faster on an H100.
    const Evict evict = p.num_query_tiles<PIECE_ROWS>(request) == 1 ? Evict::first : Evict::normal;
#pragma unroll
    for (int i = 0; i < PANELS; ++i) {
      const int box[] = {int(layer), int(at.page), int(at.slot), 0, i % LATENT_PANELS * TILE};
      void* rows = shared.keys[key_slot.stage].panels[i].rows[first_row];
      const TensorMap& map = i < LATENT_PANELS ? params.v_map : params.k_map;
      if constexpr (CLUSTER > 1) {
        tma_multicast(rows, map, box, filled, (1 << CLUSTER) - 1, evict);
      } else {
        tma_load(rows, map, box, filled, evict);
      }
    }
  }

  __device__ void gather_keys(const Request& request, int first_key, Span readable) {
    const int own_key = first_key + lane % WARP_KEYS;
    const int own_entry = readable.has(own_key) ? p.table_entry(request, own_key) : 0;
    Mbarrier& filled = shared.key_pipeline.acquire(key_slot);
#pragma unroll 1
    for (int pass = 0; pass < PASSES; ++pass) {
      const int row = row_of(pass), key = first_key + row;
      const KeyPlace at = p.place(request, key, __shfl_sync(FULL_WARP, own_entry, row));
      shared.keys[key_slot.stage].copy_row(first_row + row, p.v.row(layer, at.page, at.slot),
                                           p.k.row(layer, at.page, at.slot), readable.has(key));
    }
    filled.arrive_after_cp_async();
  }

  const Params& params;
  const Problem& p;
  Shared& shared = shared_memory<Shared>();
  const int lane = threadIdx.x % WARP_SIZE;
  const int first_row = warp_index() * WARP_KEYS;
  const uint32_t layer = p.layer();
  Slot<1> query_slot = {};
  Slot<STAGES> key_slot = {};
};

// What the scorer and the follower both do, each with its half of the columns.
template <int FIRST_COLUMN>
class Consumer {
 public:
  __device__ explicit Consumer(const Params& params) : params(params), p(params.problem) {}

 protected:
  using Values = float[HALF / 8][4];
  using Weights = Vector<uint32_t, 4>[STEPS];

  __device__ static int thread_row(int i) {
    return first_block_row() + group_thread() / WARP_SIZE * FRAGMENT +
           threadIdx.x % WARP_SIZE / ROW_LANES + 8 * i;
  }

  // Gathered rows need a fence. With boxes they are the queries, and keys at the two ends.
  __device__ void await_keys(const Piece& piece, int tile) {
    shared.key_pipeline.wait_filled(key_slot);
    const bool is_at_end = tile == piece.key_tiles.begin || tile + 1 == piece.key_tiles.end;
    if (!HAS_BOXES || is_at_end) fence_async_shared();
  }

  // Ends a step, and gives the tile's buffer back.
  __device__ void add_weighted_values(Values& values, Weights& weights, PerRow shrink) {
    if (__any_sync(FULL_WARP, shrink[0] != 1.0f || shrink[1] != 1.0f)) scale_rows(values, shrink);
    const MatrixDescriptor v =
        mn_major(&shared.keys[key_slot.stage].panels[FIRST_COLUMN / TILE], sizeof(Panel));
    pin_registers(values);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      wgmma<T, T, true>(reinterpret_cast<float (&)[HALF / 2]>(values), weights[step].elements,
                        v + step * FRAGMENT * ROW_BYTES);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers(values);
    const int lane = threadIdx.x % WARP_SIZE;
    if (CLUSTER == 1 && lane == 0) shared.key_pipeline.release(key_slot);
    if (CLUSTER > 1 && lane < CLUSTER) shared.key_pipeline.release_to(key_slot, lane);
    key_slot.advance();
  }

  // Only the scorer's `lse` is used.
  __device__ void write_results(const Piece& piece, const Values& values, PerRow factors,
                                PerRow lse) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = thread_row(i);
      if (row >= piece.tile.num_rows) break;
      if (piece.slot == NOT_SPLIT) {
        const RowPlace at = p.output.place(piece.tile, 0, row);
        write_row(at.in(p.output.out), values, i, factors[i]);
        if (FIRST_COLUMN == 0 && p.output.lse) store_word(at.in(p.output.lse), lse[i]);
      } else {
        write_row(params.splits.values.row(piece.slot, 0, row), values, i, factors[i]);
        if (FIRST_COLUMN == 0) store_word(params.splits.lses.row(piece.slot, 0, row), lse[i]);
      }
    }
  }

  template <typename Element>
  __device__ static void write_row(Element* row, const Values& values, int i, float factor) {
#pragma unroll
    for (int block = 0; block < HALF / 8; ++block) {
      Vector<float, 2> pair;
      pair[0] = values[block][2 * i] * factor;
      pair[1] = values[block][2 * i + 1] * factor;
      store(row + FIRST_COLUMN + key_in_tile(block, 0), from_floats<Element>(pair));
    }
  }

  const Params& params;
  const Problem& p;
  Shared& shared = shared_memory<Shared>();
  Slot<STAGES> key_slot = {};
  Slot<1> handover_slot = {};
};

class Scorer : Consumer<0> {
 public:
  using Consumer::Consumer;

  __device__ __forceinline__ void operator()(const Piece& piece) {
    const QueryRow rows[2] = {query_row(p, piece.request, piece.tile, 0, thread_row(0)),
                              query_row(p, piece.request, piece.tile, 0, thread_row(1))};
    const Span seen_by_all = p.keys_of_all(piece.request, p.tokens_of(piece.tile));
    Softmax softmax;
    if (piece.is_first) softmax.start_with_sinks(p, rows);
    Values values = {};
    if (piece.key_tiles.size() > 0) shared.query_pipeline.wait_filled(query_slot);

    for (int tile = piece.key_tiles.begin; tile < piece.key_tiles.end; ++tile) {
      const Span keys = {tile * TILE, (tile + 1) * TILE};
      Scores scores;
      await_keys(piece, tile);
      multiply_keys(scores);
      if (tile + 1 == piece.key_tiles.end) release_queries();
      modify_scores(scores, p, piece.request, rows, keys.begin);
      if (!seen_by_all.covers(keys)) mask_outside_window(scores, rows, keys.begin);
      const PerRow shrink = softmax.weigh<SLACK>(scores, rows);
      Weights weights;
      round_weights(weights, scores);
      hand_over(shrink, &weights);
      add_weighted_values(values, weights, shrink);
    }

    const auto [factors, lse] = softmax.totals(1.0f);
    hand_over(factors, nullptr);
    write_results(piece, values, factors, lse);
  }

 private:
  using Scores = float[TILE / 8][4];

  __device__ void multiply_keys(Scores& scores) {
    const MatrixDescriptor q = k_major(&shared.queries), k = k_major(&shared.keys[key_slot.stage]);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < PANELS * STEPS; ++step) {
      const int byte = step / STEPS * sizeof(Panel) + step % STEPS * WGMMA_K_BYTES;
      wgmma<T>(reinterpret_cast<float (&)[TILE / 2]>(scores), q + byte, k + byte, step > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers(scores);
  }

  __device__ void release_queries() {
    if (threadIdx.x % WARP_SIZE == 0) shared.query_pipeline.release(query_slot);
    query_slot.advance();
  }

  __device__ static void round_weights(Weights& weights, const Scores& scores) {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        const float* pair = scores[2 * step + m / 2] + m % 2 * 2;
        weights[step][m] = pack_pair<T>(pair[0], pair[1]);
      }
    }
  }

  __device__ void hand_over(PerRow factors, const Weights* weights) {
    Mbarrier& filled = shared.handover_pipeline.acquire(handover_slot);
    shared.handover.factors[group_thread()] = factors;
#pragma unroll
    for (int step = 0; weights && step < STEPS; ++step) {
      shared.handover.weights[step][group_thread()] = (*weights)[step];
    }
    filled.arrive();
    handover_slot.advance();
  }

  Slot<1> query_slot = {};
};

class Follower : Consumer<HALF> {
 public:
  using Consumer::Consumer;

  __device__ __forceinline__ void operator()(const Piece& piece) {
    Values values = {};
    for (int tile = piece.key_tiles.begin; tile < piece.key_tiles.end; ++tile) {
      Weights weights;
      await_keys(piece, tile);
      const PerRow shrink = take_over(&weights);
      add_weighted_values(values, weights, shrink);
    }
    write_results(piece, values, take_over(nullptr), {});
  }

 private:
  __device__ PerRow take_over(Weights* weights) {
    shared.handover_pipeline.wait_filled(handover_slot);
    const PerRow factors = shared.handover.factors[group_thread()];
#pragma unroll
    for (int step = 0; weights && step < STEPS; ++step) {
      (*weights)[step] = shared.handover.weights[step][group_thread()];
    }
    shared.handover_pipeline.release(handover_slot);
    handover_slot.advance();
    return factors;
  }
};

// Each role walks the block's pieces for itself.
template <typename Role>
__device__ __forceinline__ SplitTile play(const Params& params, const Share& share) {
  Role role(params);
  const auto visit = [&](const Piece& piece) { role(piece); };
  if constexpr (SPLITS_KEYS) {
    return visit_share<PIECE_ROWS, TILE>(params.problem, blockIdx.x / CLUSTER, share, visit);
  }
  visit_whole_tile<PIECE_ROWS, TILE>(params.problem, (gridDim.x - 1 - blockIdx.x) / CLUSTER, visit);
  return {};
}

// A block's barriers must exist for as long as the other may signal them.
__device__ void meet_cluster() {
  if (CLUSTER == 1) return;
  cluster_arrive_relaxed();
  cluster_wait();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    mla_hopper(const __grid_constant__ Params params) {
  const Problem& p = params.problem;
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.query_pipeline.init(WARPGROUP_SIZE, GROUP_WARPS);
    shared.key_pipeline.init(WARPGROUP_SIZE, 2 * GROUP_WARPS * CLUSTER);
    shared.handover_pipeline.init(WARPGROUP_SIZE, WARPGROUP_SIZE);
  }
  if (HAS_BOXES && threadIdx.x == WARP_SIZE) {
    prefetch_tensor_map(params.k_map);
    prefetch_tensor_map(params.v_map);
  }
  __syncthreads();
  meet_cluster();
  release_next_kernel();
  if (SPLITS_KEYS && blockIdx.x < p.num_requests) p.prefetch_indices(blockIdx.x);
  wait_for_prior_kernel();

  const int worker = blockIdx.x / CLUSTER;
  Share share = {};
  if (SPLITS_KEYS)
    share = find_share<PIECE_ROWS, TILE>(p, worker, gridDim.x / CLUSTER, shared.search);
  if (warpgroup_index() == 0) {
    shrink_registers<PRODUCER_REGISTERS>();
    const SplitTile record = play<Producer>(params, share);
    if (SPLITS_KEYS && threadIdx.x == 0 && first_block_row() == 0)
      params.splits.records[worker] = record;
  } else if (warpgroup_index() == 1) {
    grow_registers<SCORER_REGISTERS>();
    play<Scorer>(params, share);
  } else {
    grow_registers<FOLLOWER_REGISTERS>();
    play<Follower>(params, share);
  }
  meet_cluster();
}
