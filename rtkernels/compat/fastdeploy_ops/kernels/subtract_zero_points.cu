// `c = product - a_scales * b_scales * azp * azp_adj + bias`. A block takes a row. Scales and `azp`
// may be one value for all. Memory bounds the speed.

#include "tensors.cuh"

struct Params {
  const Reals<> product;
  const Reals<> a_scales;
  const Reals<> b_scales;
  const Reals<OPTIONAL> bias;
  const Ints<OPTIONAL> azp;
  const Ints<> azp_adj;
  Reals<> c;
};

extern "C" __global__ void subtract_zero_points(const __grid_constant__ Params p) {
  const int64_t row = blockIdx.x;
  const float a_scale = p.a_scales[lesser(row, p.a_scales.all.rows - 1)];
  const int64_t zero = p.azp.is_given() ? int64_t(p.azp[lesser(row, p.azp.all.rows - 1)]) : 1;
  for (int64_t j : in_block(p.c.all.columns)) {
    const float scale = a_scale * p.b_scales[lesser(j, p.b_scales.all.rows - 1)];
    p.c(row, j) = p.product(row, j) - scale * float(zero * p.azp_adj[j]) + p.bias[j];
  }
}
