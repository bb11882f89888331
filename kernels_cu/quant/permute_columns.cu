// y[..., j] = x[..., order[j]], or NaN where that is no column. A thread takes one element.
// A row stays in L1 while it is gathered, so memory bounds the speed.
//
// Constants: T (element type).

#include "common/ptx/sync.cuh"
#include "common/row_grid.cuh"
#include "common/vector.cuh"

struct Params {
  Rows<const T> x;
  const int32_t* order;
  Rows<T> y;
  RowGrid rows;
  int width;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    permute_columns(const __grid_constant__ Params p) {
  const RowIndex index = p.rows.locate(blockIdx.x);
  release_next_kernel();
  wait_for_prior_kernel();

  for (int column = blockIdx.y * THREADS + threadIdx.x; column < p.width;
       column += gridDim.y * THREADS) {
    const uint32_t source = load_word<int32_t>(p.order + column);
    const T missing = from_float<T>(infinity() * 0.0f);
    store_word(index.in(p.y) + column,
               source < p.width ? load<1>(index.in(p.x) + source)[0] : missing);
  }
}
