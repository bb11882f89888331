// Where the consumers of mla_sm90.cu put a piece's results: in the output, in scratch for
// merge_splits.cu, or in shared memory, from where the key peers join them.
#pragma once

#include "attention/result_row.cuh"
#include "mla/sm90/key_peers.cuh"

// A thread's sums over its group's half of the columns.
using Values = Accumulator<HALF>;

// A row of such a half. Only the scorer, whose half is the first, knows the mass.
template <int FIRST_COLUMN>
struct HalfRow {
  ResultRow<HALF> result;
  Mass mass;

  __device__ void write_part(float* part_values, void* part_mass) const {
    result.write_floats<HALF>(part_values + FIRST_COLUMN);
    if (FIRST_COLUMN == 0) store_word(part_mass, mass);
  }

  // By the whole warp. At 128 heads on an H100, stores of 4 bytes took 5 us longer.
  __device__ void write(const Output& output, RowPlace at, bool exists) const {
    const Pass pass;
    if (FIRST_COLUMN == 0 && exists) output.write_mass(at, mass);
    T* columns = computed_once(at.in(output.out) + FIRST_COLUMN + pass.column);
#pragma unroll
    for (int run = 0; run < HALF / RUN_COLUMNS; ++run) {
      uint8_t* staged = shared_memory<Shared>().handover.staging(FIRST_COLUMN / HALF, run % 2);
      result.stage(staged + pass.stored, run);
      __syncwarp();
      const uint4 vector = load_word<uint4>(staged + pass.loaded);
      if (exists) store_word(columns + run * RUN_COLUMNS, vector);
    }
    __syncwarp();
  }
};

// By the whole warpgroup.
template <int FIRST_COLUMN>
__device__ void write_results(const Params& params, const Piece& piece, const Values& values,
                              PerRow factors, const Mass (&masses)[2]) {
  const Output& output = params.problem.output;
  if (KEY_PEERS > 1) await_room_for_part();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint32_t row = thread_row(i);
    const bool exists = row < piece.tile.num_rows;
    const HalfRow<FIRST_COLUMN> result = {{values, i, factors[i]}, masses[i]};
    if constexpr (KEY_PEERS > 1) {
      Part& part = shared_memory<Shared>().part;
      if (exists) result.write_part(part.values[row], &part.masses[row]);
    } else if (SPLITS_KEYS && piece.slot != NOT_SPLIT) {
      const Splits& splits = params.splits;
      if (!exists) continue;
      result.write_part(splits.values.row(piece.slot, 0, row),
                        splits.masses.row(piece.slot, 0, row));
    } else if (__any_sync(FULL_WARP, exists)) {
      result.write(output, output.place(piece.tile, 0, row), exists);
    }
  }
  if constexpr (KEY_PEERS > 1) join_parts(output, piece.tile);
}
