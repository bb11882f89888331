// How the key peers of the Hopper MLA kernels join their results.
#pragma once

#include "mla/sm90/layout.cuh"

__device__ inline uint32_t key_rank() { return blockIdx.x % KEY_PEERS; }

// The part takes the place of the keys, which the other group may still be reading.
__device__ inline void await_room_for_part() {
  constexpr int BARRIER = 1;
  barrier_sync_apart(BARRIER, 2 * WARPGROUP_SIZE);
}

// The second and third warpgroups of all key peers share out the rows, and read every peer's part
// of each.
__device__ void join_parts(const Output& output, const QueryTile& tile) {
  constexpr uint32_t COLUMNS = VALUE_DIM / WARPGROUP_SIZE, GROUPS = 2 * KEY_PEERS;
  constexpr uint32_t BATCH = 8 / KEY_PEERS;  // rows whose loads are in flight together
  const int column = group_thread() * COLUMNS, group = 2 * key_rank() + warpgroup_index() - 1;
  cluster_sync();  // the others count as arrived once they have ended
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
