// Host versions of kernels_cu/common/ptx/tma.cuh.
#pragma once

#include "common/ptx/convert.cuh"
#include "common/ptx/mbarrier.cuh"

struct alignas(64) TensorMap : simulator::TensorLayout {};

enum class Evict : uint64_t { normal, first };

inline void prefetch_tensor_map(const TensorMap&) {}

template <int AXES>
void tma_prefetch(const TensorMap&, const int (&)[AXES]) {}

template <int AXES>
void tma_load(void* shared, const TensorMap& map, const int (&at)[AXES], Mbarrier& landed,
              Evict = Evict::normal, CALL_SITE) {
  simulator::load_box(shared_address(shared, site), {map, at, AXES}, shared_address(&landed, site),
                      site);
}

inline void tma_load(void* shared, const void* global, uint32_t bytes, Mbarrier& landed,
                     CALL_SITE) {
  simulator::load_bulk(shared_address(shared, site), global, bytes, shared_address(&landed, site),
                       site);
}

inline void tma_load_streaming(void* shared, const void* global, uint32_t bytes, Mbarrier& landed,
                               CALL_SITE) {
  tma_load(shared, global, bytes, landed, site);
}

template <int AXES>
void tma_multicast(void* shared, const TensorMap& map, const int (&at)[AXES], Mbarrier& landed,
                   uint16_t ranks, Evict = Evict::normal, CALL_SITE) {
  for (int rank = 0; ranks >> rank; ++rank) {
    if (!(ranks >> rank & 1)) continue;
    simulator::load_box(cluster_address(shared, rank, site), {map, at, AXES},
                        cluster_address(&landed, rank, site), site);
  }
}

template <int AXES>
void tma_store(const TensorMap& map, const int (&at)[AXES], const void* shared, CALL_SITE) {
  simulator::store_box({map, at, AXES}, shared_address(shared, site), nullptr, site);
}

namespace simulator {

template <typename T>
unsigned add_pair(unsigned a, unsigned b) {
  const float2 x = unpack_pair<T>(a), y = unpack_pair<T>(b);
  return pack_pair<T>(x.x + y.x, x.y + y.y);
}

}  // namespace simulator

inline void tma_add(const TensorMap& map, const int (&at)[3], const void* shared, CALL_SITE) {
  if (!map.is_float16 && !map.is_bfloat16) simulator::fail("these are no 16-bit floats", site);
  const auto add = map.is_float16 ? simulator::add_pair<float16> : simulator::add_pair<bfloat16>;
  simulator::store_box({map, at, 3}, shared_address(shared, site), add, site);
}

inline void tma_store_commit() { simulator::commit_stores(); }

template <int PENDING>
void tma_store_wait() {
  simulator::wait_for_stores(PENDING);
}

inline void fence_async_shared() {}
