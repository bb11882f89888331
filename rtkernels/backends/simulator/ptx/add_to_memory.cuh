// The host version of kernels_cu/common/ptx/add_to_memory.cuh.
#pragma once

#include "common/ptx/memory.cuh"
#include "common/ptx/narrow.cuh"

template <typename T>
void add_two_pairs_to(T* address, uint2 pairs, CALL_SITE) {
  const uint2 held = load_word<uint2>(address, site);
  const uint32_t ones = pack_pair<T>(1.0f, 1.0f);
  const uint2 sums = {fma_pair<T>(held.x, ones, pairs.x), fma_pair<T>(held.y, ones, pairs.y)};
  store_word(address, sums, site);
}
