// Host versions of kernels_cu/common/ptx/wgmma.cuh. A product runs when it is waited for.
#pragma once

#include "common/accumulator.cuh"
#include "common/matrix_descriptor.cuh"
#include "common/ptx/warpgroup.cuh"

template <int N, typename A, typename B>
struct WgmmaForm;

#include "wgmma_forms.cuh"

namespace simulator {

template <typename T>
constexpr Element ELEMENT = is_same<T, float16>         ? Element::float16
                            : is_same<T, bfloat16>      ? Element::bfloat16
                            : is_same<T, float8_e4m3fn> ? Element::e4m3
                            : is_same<T, float8_e5m2>   ? Element::e5m2
                            : is_same<T, int8_t>        ? Element::int8
                                                        : Element::uint8;

}  // namespace simulator

template <typename A, typename B, bool TRANSPOSED_B, int N, typename Value, typename OperandA>
void wgmma(Accumulator<N, Value>& d, const OperandA& a, MatrixDescriptor b, bool accumulate,
           CALL_SITE) {
  using simulator::ELEMENT;
  static_assert(!TRANSPOSED_B || sizeof(B) == 2);
  static_assert(sizeof(WgmmaForm<N, A, B>) > 0);  // which a GPU would need
  simulator::Wgmma product = {ELEMENT<A>, ELEMENT<B>, N, TRANSPOSED_B, accumulate};
  product.b_descriptor = b.bits();
  if constexpr (is_same<OperandA, MatrixDescriptor>) {
    product.a_descriptor = a.bits();
    simulator::start_wgmma(product, d.entries, nullptr, site);
  } else {
    simulator::start_wgmma(product, d.entries, a.elements, site);
  }
}

inline void wgmma_fence(CALL_SITE) { __syncwarp(FULL_WARP, site); }

inline void wgmma_commit(CALL_SITE) { simulator::commit_wgmmas(site); }

template <int PENDING>
void wgmma_wait(CALL_SITE) {
  simulator::wait_for_wgmmas(PENDING, site);
}

template <typename Registers>
void pin_registers(Registers&) {}

template <typename Sums>
void define_sums(Sums&) {}
