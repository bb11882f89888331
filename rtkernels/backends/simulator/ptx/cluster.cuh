// Host versions of kernels_cu/common/ptx/cluster.cuh. The blocks of a cluster run together.
#pragma once

#include "common/ptx/memory.cuh"

inline uint32_t cluster_rank() { return simulator::cluster_rank(); }

inline uint32_t cluster_address(const void* shared, uint32_t rank, CALL_SITE) {
  return simulator::address_in_block(shared_address(shared, site), rank, site);
}

template <typename Value>
Value* cluster_pointer(Value* shared, uint32_t rank, CALL_SITE) {
  return static_cast<Value*>(simulator::shared_pointer(cluster_address(shared, rank, site)));
}

inline void store_cluster(uint32_t address, float2 value, CALL_SITE) {
  store_word(simulator::shared_pointer(address), value, site);
}

inline void cluster_arrive(CALL_SITE) { simulator::arrive_in_cluster(site); }

inline void cluster_arrive_relaxed(CALL_SITE) { cluster_arrive(site); }

inline void cluster_wait(CALL_SITE) { simulator::wait_for_cluster(site); }

inline void cluster_sync(CALL_SITE) {
  cluster_arrive(site);
  cluster_wait(site);
}

inline void cluster_sync_relaxed(CALL_SITE) { cluster_sync(site); }
