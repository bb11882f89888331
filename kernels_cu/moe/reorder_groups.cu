// For experts in act-order: gives each listed row of x the order of its own matrix's columns, and
// gathers it if the list has sources. The grid is (tiles, rows of a tile).
//
// Constants: those of quant/permutation.cuh.

#include "common/ptx/sync.cuh"
#include "linear/groups.cuh"
#include "quant/permutation.cuh"

struct Params {
  Permutation permutation;  // x and y are [batch, token, column], and order [matrix, column]
  Groups groups;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    reorder_groups(const __grid_constant__ Params p) {
  const Permutation& arrays = p.permutation;
  release_next_kernel();
  wait_for_prior_kernel();
  const RowTile tile = p.groups.tile(blockIdx.x);
  if (blockIdx.y >= tile.tokens) return;

  const int row = tile.first_token + blockIdx.y;
  const int source = p.groups.sources ? p.groups.source(row) : row;
  arrays.apply(arrays.x.row(tile.batch, source), arrays.order.row(tile.weight_batch),
               arrays.y.row(tile.batch, row));
}
