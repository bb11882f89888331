// One instruction of common/ptx/narrow_mma.cuh, on registers as they come.
//
// Constants: A, B, Scale (float for none), FIRST_BYTE.

#include "common/ptx/narrow_mma.cuh"

struct Params {
  const uint32_t* registers;  // [lane, 8]: four of A, two of B, and the scales of each
  float* sums;                // [lane, 4]
};

extern "C" __global__ void __launch_bounds__(THREADS) narrow_product(Params p) {
  const uint32_t* own = p.registers + 8 * threadIdx.x;
  const uint32_t a[4] = {own[0], own[1], own[2], own[3]};
  auto& c = *reinterpret_cast<float (*)[4]>(p.sums + 4 * threadIdx.x);
  if constexpr (is_same<Scale, float>) {
    mma_fp8<A, B>(c, a, own[4], own[5]);
  } else {
    mma_block_scaled<A, B, Scale>(c, a, own[4], own[5], own[6], own[7], FIRST_BYTE);
  }
}
