// Host versions of kernels_cu/common/ptx/memory.cuh. They check bounds and alignment.
#pragma once

#include "common/types.cuh"

template <typename Layout>
Layout& shared_memory(CALL_SITE) {
  return *static_cast<Layout*>(simulator::shared_memory(sizeof(Layout), site));
}

inline uint32_t shared_address(const void* pointer, CALL_SITE) {
  return simulator::address_of(pointer, site);
}

template <typename Word>
Word load_word(const void* address, CALL_SITE) {
  simulator::check_access(address, sizeof(Word), sizeof(Word), site);
  return *static_cast<const Word*>(address);
}

template <typename Word>
void store_word(void* address, Word word, CALL_SITE) {
  simulator::check_access(address, sizeof(Word), sizeof(Word), site);
  *static_cast<Word*>(address) = word;
}

inline uint4 load_streaming(const void* address, CALL_SITE) {
  return load_word<uint4>(address, site);
}

inline void prefetch_l2(const void* address, CALL_SITE) {
  simulator::check_access(address, 1, 1, site);
}

inline void prefetch_l2(const void* address, uint32_t bytes, CALL_SITE) {
  simulator::check_access(address, bytes, 16, site);
}

template <typename Value>
Value computed_once(Value value) {
  return value;
}
