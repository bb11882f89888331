// y = x, in another float type. A thread takes a vector; memory bounds the speed.
//
// Constants: From, To (element types), VECTOR (elements per load).

#include "common/ptx/sync.cuh"
#include "common/vector.cuh"

struct Params {
  const From* x;
  To* y;
  int64_t count;
};

extern "C" __global__ void __launch_bounds__(THREADS) convert(const __grid_constant__ Params p) {
  wait_for_prior_kernel();
  const int64_t i = (int64_t(blockIdx.x) * THREADS + threadIdx.x) * VECTOR;
  if (i < p.count) store(p.y + i, from_floats<To>(to_floats(load<VECTOR>(p.x + i))));
}
