// scores[token, head, run] = the greatest q[token, head] . k[key] over a run of RUN_KEYS keys.
//
// It is attend.cuh without the softmax: the keys are the latents of a problem with no other part,
// and a tile's rows are the heads of several tokens. The blocks along the grid's second axis each
// take a stretch of the keys. Positive factors of a whole row are left out, since only the order
// within a row counts. Memory bounds a decode step, and tensor cores a prefill.
//
// Further constants: HEADS, BLOCK_KEYS, RUN_KEYS (a power of two that divides that and WARP_KEYS),
// MIN_BLOCKS (per SM).

#include "attention/attend.cuh"
#include "common/ptx/sync.cuh"
#include "sparse/index_turn.cuh"

static_assert(HEAD_DIM == 0 && VALUE_WARPS == 1 && SLABS == 1 && STAGES > 1);

struct Params {
  Turn turn;
};

struct Shared {
  Inputs inputs;
};

// By the whole warp. `row` is one of the thread's two, and `runs` are its scores, or null.
__device__ void write_greatest(float* runs, Scores& scores, int row, int first_key, int end) {
  constexpr int LANES = RUN_KEYS >= 8 ? ROW_LANES : ceil_div(RUN_KEYS, 2), OWN = RUN_KEYS / LANES;
#pragma unroll
  for (int first = 0; first < Scores::ROW_ENTRIES; first += OWN) {
    float greatest = -infinity();
#pragma unroll
    for (int i = first; i < first + OWN; ++i) greatest = fmaxf(greatest, scores.in_row(row, i));
    greatest = reduce_lanes<LANES>(greatest, Max{});
    const int key = first_key + Scores::column(first / 2 * 4 + first % 2);
    if (runs && key < end && threadIdx.x % LANES == 0) store_word(runs + key / RUN_KEYS, greatest);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    block_scores(const __grid_constant__ Params params) {
  const Turn& turn = params.turn;
  const Problem& p = turn.problem;
  Inputs& inputs = shared_memory<Shared>().inputs;
  release_next_kernel();
  wait_for_prior_kernel();

  const Request request = turn.candidates().request;
  const Span tokens = turn.led_tokens<TILE_ROWS / HEADS>(request);
  const int count = tokens.size() > 0 ? p.keys_of_any(request, tokens).size() : 0;
  const int all_tiles = ceil_div(count, TILE_KEYS), share = ceil_div(all_tiles, gridDim.y);
  const int first_tile = blockIdx.y * share;
  if (ceil_div(count, BLOCK_KEYS) <= turn.top_k || first_tile >= all_tiles) return;
  const QueryTile tile = {request.index, tokens.begin * HEADS, tokens.size() * HEADS};
  const Piece piece = {request, tile, {first_tile, min(first_tile + share, all_tiles)}};

  const WarpPlace warp;
  const KeyAndValueGroups no_groups = {};
  KeyLoader loader(p, no_groups, piece, 0);
  start_copies(inputs, loader, p, tile, 0);
  QueryRow rows[SLABS][2];
  const Scorer scorer = prepare_queries(inputs, p, piece, 0, rows, warp);

  for (uint32_t step = 0; step < piece.key_tiles.size(); ++step) {
    const int stage = step % STAGES, first_key = (first_tile + step) * TILE_KEYS + warp.key;
    loader.wait_for_keys(inputs, stage);
    if (warp.row < tile.num_rows) {
      // No mask is needed for causality: a query's own block is kept whatever its score.
      const auto& holes = inputs.holes[stage][warp.key_warp];
      Scores scores[SLABS];
      scorer.multiply(scores, inputs, stage, warp, first_key);
      if (holes.any()) mask_outside_window(scores[0], rows[0], first_key, holes.of_thread());
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = warp.thread_row(i);
        float* runs = turn.scores.row(blockIdx.x + row / HEADS, row % HEADS);
        write_greatest(row < tile.num_rows ? runs : nullptr, scores[0], i, first_key, count);
      }
    }
    loader.release(inputs, stage);
  }
}
