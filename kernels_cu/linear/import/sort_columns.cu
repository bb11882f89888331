// The columns in the order of their groups, for GPTQ's act-order, and each column's place in that
// order. A warp collects the columns of one group. Where groups are too small or too large, the
// places without a column, and the columns without a place, get -1.

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"

static_assert(THREADS == WARP_SIZE);

struct Params {
  Integers g_idx;
  int32_t* order;
  int32_t* places;
  int columns;
  int group_size;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    sort_columns(const __grid_constant__ Params p) {
  const int group = blockIdx.x, lane = threadIdx.x;
  int next = group * p.group_size;
  const int end = min(next + p.group_size, p.columns);
  release_next_kernel();
  wait_for_prior_kernel();

  for (int first = 0; first < p.columns; first += WARP_SIZE) {
    const int column = first + lane;
    const int64_t own_group = column < p.columns ? p.g_idx[column] : 0;
    const bool belongs = column < p.columns && own_group == group;
    const bool is_stray = own_group < 0 || own_group >= gridDim.x;
    const uint32_t members = __ballot_sync(FULL_WARP, belongs);
    const int place = next + __popc(members & ((1u << lane) - 1));
    if (belongs && place < end) store_word(p.order + place, column);
    if (belongs || (is_stray && group == 0)) {
      store_word(p.places + column, belongs && place < end ? place : -1);
    }
    next += __popc(members);
  }
  for (int place = next + lane; place < end; place += WARP_SIZE) store_word(p.order + place, -1);
}
