// Host versions of kernels_cu/common/ptx/warpgroup.cuh.
#pragma once

#include "common/ptx/memory.cuh"
#include "common/ptx/sync.cuh"

constexpr int WARPGROUP_SIZE = 4 * WARP_SIZE;

inline int warp_index(CALL_SITE) {
  __syncwarp(FULL_WARP, site);
  return threadIdx.x / WARP_SIZE;
}

inline int warpgroup_index(CALL_SITE) { return warp_index(site) / 4; }

inline bool elect_one(CALL_SITE) {
  __syncwarp(FULL_WARP, site);
  return threadIdx.x % WARP_SIZE == 0;
}

template <int REGISTERS>
void shrink_registers(CALL_SITE) {
  simulator::set_registers(REGISTERS, site);
}

template <int REGISTERS>
void grow_registers(CALL_SITE) {
  simulator::set_registers(REGISTERS, site);
}

inline void barrier_sync_apart(int id, int threads, CALL_SITE) { barrier_sync(id, threads, site); }

template <bool TRANSPOSED = false>
void stmatrix(void* row, const uint32_t (&fragments)[4], CALL_SITE) {
  simulator::store_matrices(row, fragments, 4, TRANSPOSED, site);
}
