// out[token, head] = [x[token, head] | y[token, head]]. Memory bounds the speed.
//
// The grid's first axis is the token, and a thread copies one vector.
//
// Constants: T (element type), X_DIM, Y_DIM, VECTOR (elements per load).

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"
#include "common/vector.cuh"

struct Params {
  Rows<const T> x;
  Rows<const T> y;
  Rows<T> out;
  int num_heads;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    concat_heads(const __grid_constant__ Params p) {
  const uint32_t token = blockIdx.x, element = (blockIdx.y * THREADS + threadIdx.x) * VECTOR;
  const int head = element / (X_DIM + Y_DIM), column = element % (X_DIM + Y_DIM);
  release_next_kernel();
  wait_for_prior_kernel();
  if (head >= p.num_heads) return;

  const T* source =
      column < X_DIM ? p.x.row(token, head) + column : p.y.row(token, head) + (column - X_DIM);
  store(p.out.row(token, head) + column, load<VECTOR>(source));
}
