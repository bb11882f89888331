// `out[i, j] = x[i, j] + j * step`, in another width or order. Past a row's `lengths` it is -1.

#include "tensors.cuh"

struct Params {
  const Ints<> x;
  const Ints<OPTIONAL> lengths;
  Ints<> out;
  int step;
};

extern "C" __global__ void copy_integers(const __grid_constant__ Params p) {
  const int64_t columns = p.out.all.columns;
  for (int64_t index : in_grid(p.out.all.rows * columns)) {
    const int64_t i = index / columns, j = index % columns;
    p.out(i, j) = p.lengths.is_given() && j >= p.lengths[i] ? -1 : p.x(i, j) + j * p.step;
  }
}
