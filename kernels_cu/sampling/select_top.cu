// Lists the k largest values of each row, in the order of their columns. One block takes a row, and
// its instructions bound the speed.
//
// They all lie in the k groups with the largest tops, so given those the block reads no others.
//
// Constants: T (element type), VECTOR (elements per load), HAS_TOPS, SHORT_LIST.

#include "common/ptx/sync.cuh"
#include "sampling/list.cuh"
#include "sampling/ranking.cuh"

struct Params {
  Rows<const T> x;
  Rows<const float> tops;  // from group_tops
  Rows<int32_t> lists;     // [rows, 2, k]: scratch, for a k above SHORT_LIST
  Ranking out;
  int width;
  int k;
  int group_shift;
};

struct Shared {
  Lister lister;
  int32_t lists[2][SHORT_LIST];
};

extern "C" __global__ void __launch_bounds__(THREADS) select_top(const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  const int row = blockIdx.x;
  const T* x = p.x.row(row);
  int32_t* columns = p.lists ? p.lists.row(row, 0) : shared.lists[0];
  int32_t* groups = p.lists ? p.lists.row(row, 1) : shared.lists[1];
  const auto run_at = [&](int index) { return load_run<VECTOR>(x, index * RUN, p.width); };
  release_next_kernel();
  wait_for_prior_kernel();

  if constexpr (HAS_TOPS) {
    const int shift = p.group_shift, num_groups = ceil_div(p.width, RUN << shift);
    const auto tops_at = [&](int index) {
      return load_run<RUN>(p.tops.row(row), index * RUN, num_groups);
    };
    const auto listed_run_at = [&](int index) {
      const int group = load_word<int32_t>(groups + (index >> shift));
      return run_at(group << shift | (index & ((1 << shift) - 1)));
    };
    const float floor =
        shared.lister.list(groups, p.k, -infinity(), ceil_div(num_groups, RUN), tops_at);
    shared.lister.list(columns, p.k, floor, p.k << shift, listed_run_at);
  } else {
    shared.lister.list(columns, p.k, -infinity(), ceil_div(p.width, RUN), run_at);
  }
#pragma unroll 2
  for (int place = threadIdx.x; place < p.k; place += THREADS) {
    const int column = load_word<int32_t>(columns + place);
    p.out.put(row, place, column, fmaxf(to_float(load_word<T>(x + column)), -infinity()));
  }
}
