// Attention on any GPU: attend.cuh over the pieces that schedule.cuh deals out.
//
// Neighbouring blocks take the same keys of different heads, and so read the same pages together.
//
// Constants: SPLITS_KEYS (stream-K over the keys rather than whole tiles), MIN_BLOCKS (per SM).

#include "attention/attend.cuh"
#include "attention/padding.cuh"
#include "common/ptx/sync.cuh"

struct Params {
  Problem problem;
  Splits splits;
  KeyAndValueGroups groups;
};

struct Shared {
  Buffers buffers;
  ShareSearch search;
};

__device__ __forceinline__ void attend_and_write(const Params& params, const Piece& piece,
                                                 int kv_head) {
  const Output& output = params.problem.output;
  Buffers& buffers = shared_memory<Shared>().buffers;
  WarpResults results = attend(buffers.inputs, params.problem, params.groups, piece, kv_head);
  results.hand_out(buffers.results, piece.tile.num_rows, [&](int row) {
    const RowPlace place = output.place(piece.tile, kv_head, row);
    return [&, row, place](int column, const State<RESULT_COLUMNS>& state) {
      if (piece.slot == NOT_SPLIT) {
        output.write(place, column, state);
      } else {
        params.splits.write(piece.slot, kv_head, row, column, state);
      }
    };
  });
  if (SPLITS_KEYS) __syncthreads();  // before the next piece's inputs come
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    attention(const __grid_constant__ Params params) {
  const Problem& p = params.problem;
  const int kv_head = blockIdx.x % p.num_kv_heads;
  const int worker = blockIdx.x / p.num_kv_heads, num_workers = gridDim.x / p.num_kv_heads;
  const auto visit = [&](const Piece& piece) { attend_and_write(params, piece, kv_head); };
  release_next_kernel();
  if (SPLITS_KEYS && blockIdx.x < p.num_requests) p.prefetch_indices(blockIdx.x);
  wait_for_prior_kernel();

  if constexpr (SPLITS_KEYS) {
    ShareSearch& search = shared_memory<Shared>().search;
    const Share share = find_share<TILE_ROWS, TILE_KEYS>(p, worker, num_workers, search);
    const SplitTile record = visit_share<TILE_ROWS, TILE_KEYS>(p, worker, share, visit);
    if (kv_head == 0 && threadIdx.x == 0) params.splits.records[worker] = record;
  } else {
    visit_whole_tile<TILE_ROWS, TILE_KEYS>(p, num_workers - 1 - worker, visit);
  }
  write_padding<THREADS / WARP_SIZE>(p, threadIdx.x / WARP_SIZE);
}
