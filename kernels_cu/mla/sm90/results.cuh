// Where the consumers of the Hopper MLA kernel put a piece's results: in the output, in scratch for
// merge_splits.cu, or in shared memory, from where the key peers join them.
#pragma once

#include "attention/result_row.cuh"
#include "mla/sm90/layout.cuh"

constexpr int CONSUMERS_BARRIER = 1;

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

__device__ inline uint32_t key_rank() { return blockIdx.x % KEY_PEERS; }

// The consumers of all key peers share out the rows, and read every peer's part of each.
__device__ void join_parts(const Output& output, const QueryTile& tile) {
  constexpr uint32_t COLUMNS = VALUE_DIM / WARPGROUP_SIZE, GROUPS = 2 * KEY_PEERS;
  constexpr uint32_t BATCH = 8 / KEY_PEERS;  // rows whose loads are in flight together
  const int column = group_thread() * COLUMNS, group = 2 * key_rank() + warpgroup_index() - 1;
  cluster_sync();  // the producers count as arrived once they have ended
#pragma unroll 1
  for (int first = group; first < tile.num_rows; first += BATCH * GROUPS) {
    State<COLUMNS> states[BATCH][KEY_PEERS];
#pragma unroll
    for (int i = 0; i < BATCH * KEY_PEERS; ++i) {
      const int row = first + i / KEY_PEERS * GROUPS;
      const Part& part = *cluster_pointer(&shared_memory<Shared>().part, i % KEY_PEERS);
      if (row >= tile.num_rows) break;
      states[i / KEY_PEERS][i % KEY_PEERS] = {load<COLUMNS>(part.values[row] + column),
                                              part.masses[row]};
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int row = first + i * GROUPS;
      if (row < tile.num_rows) output.write(output.place(tile, 0, row), column, merge(states[i]));
    }
  }
  cluster_sync_relaxed();  // a block's part must last while others read it
}

// By the whole warpgroup.
template <int FIRST_COLUMN>
__device__ void write_results(const Params& params, const Piece& piece, const Values& values,
                              PerRow factors, const Mass (&masses)[2]) {
  const Output& output = params.problem.output;
  // The part takes the place of the keys, which the other group may still be reading.
  if (KEY_PEERS > 1) barrier_sync_apart(CONSUMERS_BARRIER, 2 * WARPGROUP_SIZE);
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
