// Host versions of kernels_cu/common/ptx/memory.cuh. They check bounds and alignment.
#pragma once

#include "common/types.cuh"

template <typename Layout>
Layout& shared_memory() {
  static_assert(sizeof(Layout) <= simulator::SHARED_BYTES, "a portable kernel has at most 99 KB");
  return *static_cast<Layout*>(simulator::shared_memory(sizeof(Layout)));
}

template <typename Word>
Word load_word(const void* address, simulator::Site site = simulator::Site::here()) {
  simulator::check_access(address, sizeof(Word), sizeof(Word), site);
  return *static_cast<const Word*>(address);
}

template <typename Word>
void store_word(void* address, Word word, simulator::Site site = simulator::Site::here()) {
  simulator::check_access(address, sizeof(Word), sizeof(Word), site);
  *static_cast<Word*>(address) = word;
}

inline uint4 load_streaming(const void* address, simulator::Site site = simulator::Site::here()) {
  return load_word<uint4>(address, site);
}

inline void prefetch_l2(const void* address, simulator::Site site = simulator::Site::here()) {
  simulator::check_access(address, 1, 1, site);
}

inline void prefetch_l2(const void* address, uint32_t bytes,
                        simulator::Site site = simulator::Site::here()) {
  simulator::check_access(address, bytes, 16, site);
}

template <typename Value>
Value computed_once(Value value) {
  return value;
}
