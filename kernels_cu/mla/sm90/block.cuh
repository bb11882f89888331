// How a block of the Hopper MLA kernels starts, and how its roles go through its pieces.
//
// Constants:
//   HAS_BOXES    pages hold whole runs of WARP_KEYS, which TMA can move.
//   SPLITS_KEYS  stream-K over the keys, for merge_splits.cu to join, rather than whole tiles.
//   ROW_PEERS    blocks of a cluster that take 64 rows each of a piece, and share its keys.
//   KEY_PEERS    or else those that each take part of a whole tile's keys, and join the results.
#pragma once

#include "attention/padding.cuh"
#include "common/ptx/sync.cuh"
#include "mla/sm90/key_peers.cuh"
#include "mla/sm90/producer.cuh"

constexpr int PREFETCHED_TILES = 2;  // which saves 0.5 us on an H100
constexpr int CLUSTER = ROW_PEERS * KEY_PEERS;
static_assert(KEY_PEERS == 1 || (ROW_PEERS == 1 && !SPLITS_KEYS));

// Visits this block's query tile, if it has one, with its part of the keys.
template <typename Visit>
__device__ void visit_own_tile(const Problem& p, Visit visit) {
  visit_whole_tile<PIECE_ROWS, TILE>(p, (gridDim.x - 1 - blockIdx.x) / CLUSTER, [&](Piece piece) {
    if constexpr (KEY_PEERS > 1) {
      piece.key_tiles = piece.key_tiles.part<KEY_PEERS>(key_rank());
      piece.is_first = key_rank() == 0;
    }
    visit(piece);
  });
}

// By the whole block. With a cache of codes, the roles have no registers to spare for their share.
__device__ const Share& set_aside(const Share& share) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.share = share;
  __syncthreads();
  return shared.share;
}

// Each role walks the block's pieces for itself.
template <typename Role>
__device__ __forceinline__ SplitTile play(const Params& params, const Share& share) {
  Role role(params);
  const auto visit = [&](const Piece& piece) { role(piece); };
  if constexpr (SPLITS_KEYS) {
    return visit_share<PIECE_ROWS, TILE>(params.problem, blockIdx.x / CLUSTER, share, visit);
  }
  visit_own_tile(params.problem, visit);
  return {};
}

// Brings a block's first keys into L2, so that memory has work while the prior kernel ends. That
// may yet change the lengths and the table, which only spoils the guess. A warp takes WARP_KEYS.
__device__ void prefetch_keys(const Params& params) {
  const Problem& p = params.problem;
  const int offset = warp_index() * WARP_KEYS;
  if (offset >= PREFETCHED_TILES * TILE || first_block_row() > 0) return;
  visit_own_tile(p, [&](const Piece& piece) {
    const int key = piece.key_tiles.begin * TILE + offset;
    if (key >= min(piece.key_tiles.end * TILE, piece.request.num_keys / KEY_TOKENS)) return;
    const KeyPlace at = p.place(piece.request, key, p.table_entry(piece.request, key));
    if (!at.exists() || !elect_one()) return;
    for_each_box(params, p.layer(), at,
                 [](int, const TensorMap& map, const auto& corner) { tma_prefetch(map, corner); });
  });
}

// By the whole block, while the prior kernel may still run.
__device__ __forceinline__ void start_block(const Params& params) {
  const Problem& p = params.problem;
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.query_pipeline.init(WARPGROUP_SIZE, GROUP_WARPS);
    shared.key_pipeline.init(WARPGROUP_SIZE, 2 * GROUP_WARPS * RELEASING_LANES * ROW_PEERS);
    shared.handover_pipeline.init(WARPGROUP_SIZE, FOLLOWERS * WARPGROUP_SIZE);
  }
  if (HAS_BOXES && threadIdx.x == WARP_SIZE) {
    if (HEAD_DIM > 0) prefetch_tensor_map(params.k_map);
    prefetch_tensor_map(params.v_map);
  }
  __syncthreads();
  if (ROW_PEERS > 1) cluster_sync_relaxed();
  release_next_kernel();
  if (blockIdx.x < p.num_requests) p.prefetch_indices(blockIdx.x);
  if (HAS_BOXES && !SPLITS_KEYS) prefetch_keys(params);
}

// By the whole block.
__device__ __forceinline__ Share own_share(const Params& params) {
  if (!SPLITS_KEYS) return {};
  return find_share<PIECE_ROWS, TILE>(params.problem, blockIdx.x / ROW_PEERS, gridDim.x / ROW_PEERS,
                                      shared_memory<Shared>().search, params.tile_parts);
}

template <typename Role>
__device__ __forceinline__ void produce(const Params& params, const Share& share) {
  const SplitTile record = play<Role>(params, share);
  if (SPLITS_KEYS && threadIdx.x == 0 && first_block_row() == 0)
    params.splits.records[blockIdx.x / ROW_PEERS] = record;
}

// A block's barriers must last while the other may signal them.
__device__ inline void end_block() {
  if (ROW_PEERS > 1) cluster_sync_relaxed();
}
