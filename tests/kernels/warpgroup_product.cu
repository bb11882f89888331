// out = a b^T, or with TRANSPOSED_B a b, by one warpgroup and one panel's depth.
//
// Constants: A, B, Sum (types), N, SWIZZLE, A_IN_REGISTERS, TRANSPOSED_B.

#include "common/ptx/tma.cuh"
#include "common/warpgroup_mma.cuh"

constexpr int STEPS = SWIZZLE / WGMMA_K_BYTES, DEPTH = SWIZZLE / sizeof(A);
constexpr int B_ROWS = TRANSPOSED_B ? DEPTH : N, B_ROW_BYTES = N * SWIZZLE / B_ROWS;

struct Params {
  const uint8_t* a;  // [64, SWIZZLE]
  const uint8_t* b;  // [B_ROWS, B_ROW_BYTES]
  Sum* out;          // [64, N]
};

struct Shared {
  SharedTile<uint8_t, WGMMA_M, SWIZZLE> a;
  SharedTile<uint8_t, B_ROWS, B_ROW_BYTES> b;
};

template <int ROWS, int ROW_BYTES>
__device__ void fill(SharedTile<uint8_t, ROWS, ROW_BYTES>& tile, const uint8_t* matrix) {
  for (int i = threadIdx.x; i < ROWS * ROW_BYTES; i += THREADS) {
    *tile.at(i / ROW_BYTES, i % ROW_BYTES) = matrix[i];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    warpgroup_product(const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  fill(shared.a, p.a);
  fill(shared.b, p.b);
  fence_async_shared();
  __syncthreads();

  const int lane = threadIdx.x % WARP_SIZE, first_row = 16 * warp_index() + lane / 4;
  Fragment a[STEPS];
#pragma unroll
  for (int i = 0; i < 4 * STEPS; ++i) {
    const int row = first_row + i % 2 * 8, byte = i / 2 * 16 + lane % 4 * 4;
    a[i / 4][i % 4] = load_word<uint32_t>(p.a + row * SWIZZLE + byte);
  }
  auto sums = Accumulator<N, Sum>::of([](int) { return 777; });  // for the first step to drop
  const TileOperand<decltype(shared.b), TRANSPOSED_B> b(shared.b);
  pin_registers(a);
  pin_registers(sums);
  wgmma_fence();
  if constexpr (A_IN_REGISTERS) {
    warpgroup_mma<STEPS, A, B>(sums, a, b);
  } else {
    warpgroup_mma<STEPS, A, B>(sums, TileOperand(shared.a), b);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin_registers(sums);
#pragma unroll
  for (int i = 0; i < N / 2; ++i)
    p.out[(16 * warp_index() + sums.row(i)) * N + sums.column(i)] = sums[i];
}
