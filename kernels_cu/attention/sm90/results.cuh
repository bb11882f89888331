// How a consumer warp of the Hopper kernel writes its 16 rows of a piece.
#pragma once

#include "attention/result_row.cuh"
#include "attention/sm90/layout.cuh"

template <int WIDTH>
__device__ void write_part(const ResultRow<WIDTH>& result, Mass mass, float* part_values,
                           float* part_mass) {
  result.template write_floats<VALUE_DIM>(part_values);
  store_word(part_mass, mass);
}

// By the whole warp.
template <int WIDTH>
__device__ void write_row(const ResultRow<WIDTH>& result, Mass mass, const Output& output,
                          RowPlace at, bool exists, uint8_t* staged) {
  constexpr int RUNS = ceil_div(VALUE_DIM, RUN_COLUMNS);
  const Pass pass;
  uint8_t *stored = staged + pass.stored, *loaded = staged + pass.loaded;
#pragma unroll
  for (int run = 0; run < RUNS; ++run) result.stage(stored + run * sizeof(StagedRun), run);
  __syncwarp();
  Vector<T, LANE_COLUMNS> vectors[RUNS];
#pragma unroll
  for (int run = 0; run < RUNS; ++run)
    vectors[run].words[0] = load_word<uint4>(loaded + run * sizeof(StagedRun));
  if (!exists) return;
  Out* columns = at.in(output.out) + pass.column;
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const int start = run * RUN_COLUMNS;
    if (start + pass.column < VALUE_DIM)
      store_word(columns + start, output.stored(vectors[run]).words[0]);
  }
  if (pass.column == 0) output.write_mass(at, mass);
}

// The one scale of all of a head's values; 1 if there is none, or there are more.
__device__ inline float value_scale(const Params& params, int kv_head) {
  const Problem& p = params.problem;
  if (IS_NVFP4) return params.groups.v.global_scale[0];
  return V_BY_CHANNEL ? 1.0f : head_scale(p.v_scales, p.layer(), kv_head);
}

template <int WIDTH>
__device__ void write_results(const Params& params, const HeadPiece& piece, int warp,
                              const Accumulator<WIDTH>& sums, const Softmax& softmax) {
  const Problem& p = params.problem;
  const QueryTile tile = piece.tile;
  const int kv_head = piece.kv_head, slot = uniform(piece.slot);
  const auto [factors, masses] = softmax.totals(value_scale(params, kv_head));
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = thread_row(warp, i);
    const ResultRow<WIDTH> result = {sums, i, factors[i]};
    if (slot == NOT_SPLIT) {
      const RowPlace at = p.output.place(tile, kv_head, row);
      if constexpr (!WRITES_PART) {
        uint8_t* staged = shared_memory<Shared>().results[warp];
        write_row(result, masses[i], p.output, at, row < tile.num_rows, staged);
      } else if (row < tile.num_rows) {
        write_part(result, masses[i], at.in(p.output.out), at.in(p.output.lse));
      }
    } else if (row < tile.num_rows) {
      const Splits& splits = params.splits;
      write_part(result, masses[i], splits.values.row(slot, kv_head, row),
                 splits.masses.row(slot, kv_head, row));
    }
    __syncwarp();
  }
}
