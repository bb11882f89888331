// Host versions of kernels_cu/common/ptx/wgmma.cuh. A product runs when it is waited for.
#pragma once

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

template <typename A, typename B = A, bool TRANSPOSED_B = false, typename Sum, int SUMS,
          typename OperandA>
void wgmma(Sum (&d)[SUMS], const OperandA& a, MatrixDescriptor b, bool accumulate = true,
           CALL_SITE) {
  using simulator::ELEMENT;
  static_assert(!TRANSPOSED_B || sizeof(B) == 2);
  static_assert(sizeof(WgmmaForm<2 * SUMS, A, B>) > 0);  // which a GPU would need
  simulator::Wgmma product = {ELEMENT<A>, ELEMENT<B>, 2 * SUMS, TRANSPOSED_B, accumulate};
  product.b_descriptor = b.bits();
  if constexpr (is_same<OperandA, MatrixDescriptor>) {
    product.a_descriptor = a.bits();
    simulator::start_wgmma(product, d, nullptr, site);
  } else {
    simulator::start_wgmma(product, d, a, site);
  }
}

inline void wgmma_fence(CALL_SITE) { __syncwarp(FULL_WARP, site); }

inline void wgmma_commit(CALL_SITE) { simulator::commit_wgmmas(site); }

template <int PENDING>
void wgmma_wait(CALL_SITE) {
  simulator::wait_for_wgmmas(PENDING, site);
}

template <typename Value, int COUNT>
void pin_registers(Value (&)[COUNT]) {}

template <typename Sum, int SUMS>
void define_sums(Sum (&)[SUMS]) {}
