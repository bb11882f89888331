// How a consumer warp of the Hopper kernel writes its 16 rows of a piece.
#pragma once

#include "attention/result_row.cuh"
#include "attention/sm90/layout.cuh"

template <int BLOCKS>
__device__ void write_part(const ResultRow<BLOCKS>& result, float lse, const Splits& splits,
                           uint32_t slot, uint32_t kv_head, uint32_t row) {
  result.template write_floats<VALUE_DIM>(splits.values.row(slot, kv_head, row));
  store_word(splits.lses.row(slot, kv_head, row), lse);
}

// By the whole warp.
template <int BLOCKS>
__device__ void write_row(const ResultRow<BLOCKS>& result, float lse, const Output& output,
                          RowPlace at, bool exists, uint8_t* staged) {
  constexpr int RUNS = ceil_div(VALUE_DIM, RUN_COLUMNS);
  const Pass pass;
  uint8_t *stored = staged + pass.stored, *loaded = staged + pass.loaded;
#pragma unroll
  for (int run = 0; run < RUNS; ++run) result.stage(stored + run * STAGED_BYTES, run);
  __syncwarp();
  uint4 vectors[RUNS];
#pragma unroll
  for (int run = 0; run < RUNS; ++run) vectors[run] = load_word<uint4>(loaded + run * STAGED_BYTES);
  if (!exists) return;
  T* columns = at.in(output.out) + pass.column;
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const int start = run * RUN_COLUMNS;
    if (start + pass.column < VALUE_DIM) store_word(columns + start, vectors[run]);
  }
  if (output.lse && pass.column == 0) store_word(at.in(output.lse), lse);
}

template <int BLOCKS>
__device__ void write_results(const Params& params, const HeadPiece& piece, int warp,
                              const float (&sums)[BLOCKS][4], const Softmax& softmax) {
  const Problem& p = params.problem;
  const QueryTile tile = piece.tile;
  const int kv_head = piece.kv_head, slot = uniform(piece.slot);
  const float value_scale = head_scale(p.v_scales, p.layer(), kv_head) / WEIGHT_BOOST;
  const auto [factors, lse] = softmax.totals(value_scale);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = thread_row(warp, i);
    const ResultRow<BLOCKS> result = {sums, i, factors[i]};
    if (slot == NOT_SPLIT) {
      uint8_t* staged = shared_memory<Shared>().results[warp];
      const RowPlace at = p.output.place(tile, kv_head, row);
      write_row(result, lse[i], p.output, at, row < tile.num_rows, staged);
    } else if (row < tile.num_rows) {
      write_part(result, lse[i], params.splits, slot, kv_head, row);
    }
    __syncwarp();
  }
}
