// `out = x` in another dtype, or with a `numerator` that is not 0, `out = numerator / x`.

#include "tensors.cuh"

struct Params {
  const Reals<> x;
  Reals<> out;
  float numerator;
};

extern "C" __global__ void copy_reals(const __grid_constant__ Params p) {
  for (int64_t i : in_grid(p.out.all.rows)) {
    const float x = p.x[i];
    p.out[i] = p.numerator == 0 ? x : p.numerator / x;
  }
}
