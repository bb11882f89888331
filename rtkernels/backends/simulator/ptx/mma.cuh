// Host versions of kernels_cu/common/ptx/mma.cuh.
#pragma once

#include "common/ptx/memory.cuh"

template <int MATRICES>
void ldmatrix(uint32_t (&fragments)[MATRICES], const void* row, CALL_SITE) {
  simulator::load_matrices(fragments, row, MATRICES, false, site);
}

template <int MATRICES>
void ldmatrix_transposed(uint32_t (&fragments)[MATRICES], const void* row, CALL_SITE) {
  simulator::load_matrices(fragments, row, MATRICES, true, site);
}

template <typename T>
void mma_m16n8k16(float (&c)[4], const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high,
                  CALL_SITE) {
  using simulator::Element;
  const Element element = is_same<T, bfloat16> ? Element::bfloat16 : Element::float16;
  simulator::mma(element, c, a, b_low, b_high, site);
}

inline void mma_m16n8k32(int (&c)[4], const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high,
                         CALL_SITE) {
  simulator::mma(simulator::Element::int8, c, a, b_low, b_high, site);
}

inline void mma_m16n8k32(float (&c)[4], const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high,
                         CALL_SITE) {
  simulator::mma(simulator::Element::e4m3, c, a, b_low, b_high, site);
}
