// out = a b^T, or with TRANSPOSED_B a b, by one warpgroup and one panel's depth.
//
// Constants: A, B, Sum (types), N, SWIZZLE, A_IN_REGISTERS, TRANSPOSED_B.

#include "common/ptx/tma.cuh"
#include "common/ptx/wgmma.cuh"

constexpr int STEPS = SWIZZLE / WGMMA_K_BYTES, DEPTH = SWIZZLE / sizeof(A);
constexpr int B_ROWS = TRANSPOSED_B ? DEPTH : N, B_ROW_BYTES = N * SWIZZLE / B_ROWS;

struct Params {
  const uint8_t* a;  // [64, SWIZZLE]
  const uint8_t* b;  // [B_ROWS, B_ROW_BYTES]
  Sum* out;          // [64, N]
};

struct Shared {
  alignas(1024) uint8_t a[WGMMA_M * SWIZZLE];
  alignas(1024) uint8_t b[N * SWIZZLE];
};

__device__ void fill_panels(uint8_t* panels, const uint8_t* matrix, int rows, int row_bytes) {
  for (int i = threadIdx.x; i < rows * row_bytes; i += THREADS) {
    const int row = i / row_bytes, panel = i % row_bytes / SWIZZLE;
    panels[panel * rows * SWIZZLE + swizzled_offset<SWIZZLE>(row, i % SWIZZLE)] = matrix[i];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    warpgroup_product(const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  fill_panels(shared.a, p.a, WGMMA_M, SWIZZLE);
  fill_panels(shared.b, p.b, B_ROWS, B_ROW_BYTES);
  fence_async_shared();
  __syncthreads();

  const int lane = threadIdx.x % WARP_SIZE, first_row = 16 * warp_index() + lane / 4;
  uint32_t a[STEPS][4];
#pragma unroll
  for (int i = 0; i < 4 * STEPS; ++i) {
    const int row = first_row + i % 2 * 8, byte = i / 2 * 16 + lane % 4 * 4;
    a[i / 4][i % 4] = load_word<uint32_t>(p.a + row * SWIZZLE + byte);
  }
  Sum sums[N / 2];
#pragma unroll
  for (Sum& sum : sums) sum = 777;  // for the first step to drop
  pin_registers(a);
  pin_registers(sums);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const MatrixDescriptor b =
        TRANSPOSED_B ? mn_major<SWIZZLE>(shared.b, DEPTH * SWIZZLE) + step * 16 * SWIZZLE
                     : k_major<SWIZZLE>(shared.b) + step * WGMMA_K_BYTES;
    if constexpr (A_IN_REGISTERS) {
      wgmma<A, B, TRANSPOSED_B>(sums, a[step], b, step > 0);
    } else {
      wgmma<A, B, TRANSPOSED_B>(sums, k_major<SWIZZLE>(shared.a) + step * WGMMA_K_BYTES, b,
                                step > 0);
    }
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin_registers(sums);
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    p.out[(first_row + i / 2 % 2 * 8) * N + i / 4 * 8 + lane % 4 * 2 + i % 2] = sums[i];
  }
}
