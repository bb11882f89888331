// Rounds rows of floats to float16, each over a power of two that brings its largest magnitude just
// below 2^15. Nothing overflows then, and all but the faintest keep 11 bits. A block takes a row.
//
// Constants: VECTOR.

#include "common/arrays.cuh"
#include "common/binade.cuh"
#include "common/ptx/sync.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"

struct Params {
  Rows<const float> x;
  Rows<float16> y;
  float* scales;
  Integers valid_rows;
  int width;
};

__device__ float scale_for(float largest) { return binade_of(fmaxf(largest * 0x1p-14f, 0x1p-64f)); }

extern "C" __global__ void __launch_bounds__(THREADS)
    narrow_rows(const __grid_constant__ Params p) {
  __shared__ float per_warp[THREADS / WARP_SIZE];
  const float* x = p.x.row(blockIdx.x);
  release_next_kernel();
  wait_for_prior_kernel();
  if (blockIdx.x >= p.valid_rows[0]) return;

  float largest = 0.0f;
  for (int column = threadIdx.x * VECTOR; column < p.width; column += THREADS * VECTOR) {
    const auto values = load<VECTOR>(x + column);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) largest = fmaxf(largest, fabsf(values[i]));
  }
  const float scale = scale_for(reduce_row<THREADS>(largest, Max{}, per_warp));
  if (threadIdx.x == 0) store_word(p.scales + blockIdx.x, scale);

  const float factor = 1.0f / scale;
  for (int column = threadIdx.x * VECTOR; column < p.width; column += THREADS * VECTOR) {
    auto values = load<VECTOR>(x + column);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) values[i] *= factor;
    store(p.y.row(blockIdx.x) + column, from_floats<float16>(values));
  }
}
