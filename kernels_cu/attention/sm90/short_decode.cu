// Attention for a few requests with few queries and keys each, where latency bounds the speed.
//
// Split-KV in a cluster, which takes one request and KV head. Its blocks divide the keys
// (attend.cuh), then the rows, and merge through distributed shared memory (DSMEM), which saves a
// second kernel.
//
// The grid is (CLUSTER, KV head, request). Constants: CLUSTER (blocks), MIN_BLOCKS (per SM).

#include "attention/attend.cuh"
#include "attention/padding.cuh"
#include "common/ptx/mbarrier.cuh"
#include "common/ptx/sync.cuh"

// Row r of a tile is merged by block r % CLUSTER.
constexpr int OWN_ROWS = TILE_ROWS / CLUSTER;
constexpr int ROW_BYTES = CLUSTER * (PART_COLUMNS * sizeof(float) + sizeof(Mass));

struct Params {
  Problem problem;
  KeyAndValueGroups groups;
};

// Each block's results for the rows that this block merges.
struct Inbox {
  alignas(16) float values[CLUSTER][OWN_ROWS][PART_COLUMNS];
  Mass masses[CLUSTER][OWN_ROWS];
  Mbarrier landed;
};

struct Shared {
  Buffers buffers;
  Inbox inbox;
};

__device__ Piece own_piece(const Problem& p, const Request& request, int index, uint32_t rank) {
  const QueryTile tile = p.query_tile<TILE_ROWS>(request, index);
  const Span all = p.keys_of_any(request, p.tokens_of(tile)).tiles<TILE_KEYS>();
  return {request, tile, all.part<CLUSTER>(rank), NOT_SPLIT, rank == 0};
}

__device__ void send(Inbox& inbox, uint32_t rank, uint32_t row, int column,
                     const State<RESULT_COLUMNS>& state) {
  const uint32_t owner = row % CLUSTER, own_row = row / CLUSTER;
  store_async(&inbox.values[rank][own_row][column], owner, state.values.words[0], inbox.landed);
  if (column > 0) return;
  Mass& mass = inbox.masses[rank][own_row];
  store_async(&mass.peak, owner, state.mass.peak, inbox.landed);
  store_async(&mass.sum, owner, state.mass.sum, inbox.landed);
}

__device__ State<RESULT_COLUMNS> merge_received(const Inbox& inbox, int own_row, int column) {
  State<RESULT_COLUMNS> parts[CLUSTER];
#pragma unroll
  for (int i = 0; i < CLUSTER; ++i) {
    parts[i] = {load<RESULT_COLUMNS>(&inbox.values[i][own_row][column]), inbox.masses[i][own_row]};
  }
  return merge(parts);
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    short_decode(const __grid_constant__ Params params) {
  const Problem& p = params.problem;
  Buffers& buffers = shared_memory<Shared>().buffers;
  Inbox& inbox = shared_memory<Shared>().inbox;
  const uint32_t rank = blockIdx.x, kv_head = blockIdx.y;
  if (threadIdx.x == 0) {
    inbox.landed.init(1);
    fence_mbarrier_init();
  }
  cluster_arrive_relaxed();
  if (rank == 0 && kv_head == 0) p.prefetch_indices(blockIdx.z);
  cluster_wait();
  wait_for_prior_kernel();

  const Request request = p.request(blockIdx.z);
  for (int index = 0; index < p.num_query_tiles<TILE_ROWS>(request); ++index) {
    if (index > 0) cluster_sync();  // all inboxes are free again
    const Piece piece = own_piece(p, request, index, rank);
    const uint32_t own_rows = (piece.tile.num_rows + CLUSTER - 1 - rank) / CLUSTER;
    attend(buffers.inputs, p, params.groups, piece, kv_head)
        .stage(buffers.results, 0, piece.tile.num_rows);
    // Not sooner: clusters placed beside running ones are at times slower
    // (H100, one request of 16384 keys: 25.8 us, against 29.1).
    release_next_kernel();
    for_each_run(piece.tile.num_rows, [&](int row, int column) {
      send(inbox, rank, row, column, merge_key_warps(buffers.results, row, column));
    });
    if (threadIdx.x == 0) inbox.landed.arrive_expecting(own_rows * ROW_BYTES);
    inbox.landed.wait(index % 2);
    for_each_run(own_rows, [&](int own_row, int column) {
      const RowPlace place = p.output.place(piece.tile, kv_head, own_row * CLUSTER + rank);
      p.output.write(place, column, merge_received(inbox, own_row, column));
    });
  }
  write_padding<THREADS / WARP_SIZE>(p, threadIdx.x / WARP_SIZE);
}
