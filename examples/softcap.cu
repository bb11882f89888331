// y = cap * tanh(x / cap). A block takes THREADS columns of one row. Constants: T, THREADS.

#include "common/arrays.cuh"
#include "common/ptx/convert.cuh"

struct Params {
  Rows<const T> x;
  Rows<T> y;
  int width;
  float cap;
};

extern "C" __global__ void softcap(const Params p) {
  const int row = blockIdx.x;
  const int column = blockIdx.y * THREADS + threadIdx.x;
  if (column >= p.width) return;
  const float value = to_float(p.x.row(row)[column]);
  p.y.row(row)[column] = from_float<T>(p.cap * tanhf(value / p.cap));
}
