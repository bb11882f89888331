// Host versions of kernels_cu/common/ptx/mbarrier.cuh.
#pragma once

#include "common/ptx/cluster.cuh"

struct RemoteBarrier {
  uint32_t address;

  explicit operator bool() const { return address != 0; }

  void arrive(CALL_SITE) const { simulator::arrive_at_mbarrier(address, 0, site); }
};

struct Mbarrier {
  uint64_t state;

  void init(uint32_t arrivals, CALL_SITE) {
    simulator::init_mbarrier(shared_address(this, site), arrivals, site);
  }

  void arrive(CALL_SITE) { arrive_expecting(0, site); }

  RemoteBarrier at(uint32_t rank, CALL_SITE) const { return {cluster_address(this, rank, site)}; }

  void deliver_to(uint32_t rank, uint32_t& word, uint32_t value, CALL_SITE) {
    const uint32_t barrier = cluster_address(this, rank, site);
    simulator::arrive_at_mbarrier(barrier, sizeof value, site);
    simulator::store_async(cluster_address(&word, rank, site), &value, sizeof value, barrier, site);
  }

  void arrive_expecting(uint32_t bytes, CALL_SITE) {
    simulator::arrive_at_mbarrier(shared_address(this, site), bytes, site);
  }

  void arrive_after_cp_async(CALL_SITE) {
    simulator::arrive_after_copies(shared_address(this, site), true, site);
  }

  void hold_for_cp_async(CALL_SITE) {
    simulator::arrive_after_copies(shared_address(this, site), false, site);
  }

  void wait(uint32_t parity, CALL_SITE) {
    simulator::wait_for_mbarrier(shared_address(this, site), parity, site);
  }
};

template <typename Word>
void store_async(void* shared, uint32_t rank, Word word, Mbarrier& landed, CALL_SITE) {
  static_assert(is_same<Word, uint4> || is_same<Word, float>);
  simulator::store_async(cluster_address(shared, rank, site), &word, sizeof word,
                         cluster_address(&landed, rank, site), site);
}

inline void fence_mbarrier_init() {}
