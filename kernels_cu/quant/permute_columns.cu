// Permutes the columns of every row. The grid is (rows, blocks that share a row).
//
// Constants: those of quant/permutation.cuh.

#include "common/ptx/sync.cuh"
#include "common/row_grid.cuh"
#include "quant/permutation.cuh"

struct Params {
  Permutation permutation;
  RowGrid rows;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    permute_columns(const __grid_constant__ Params p) {
  const Permutation& arrays = p.permutation;
  const RowIndex index = p.rows.locate(blockIdx.x);
  release_next_kernel();
  wait_for_prior_kernel();
  arrays.apply(index.in(arrays.x), index.in(arrays.order), index.in(arrays.y), blockIdx.y,
               gridDim.y);
}
