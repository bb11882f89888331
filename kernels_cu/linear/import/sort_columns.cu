// For GPTQ's act-order: a stable counting sort of a matrix's columns by group, by one warp.
//
// Each group is padded to whole runs of `run_size` columns, so that a run has one scale whatever
// the groups' sizes. If a column belongs to no group or finds no room, no run gets a group.
//
// Constants: Index (of g_idx), MAX_GROUPS.

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"
#include "common/scan.cuh"
#include "common/warp.cuh"

static_assert(THREADS == WARP_SIZE);

struct Params {
  Rows<const Index> g_idx;   // [matrix, column, 1]
  Rows<int32_t> order;       // [matrix, place]: the column, or -1 for padding
  Rows<int32_t> places;      // [matrix, column]
  Rows<int32_t> run_groups;  // [matrix, run]
  int columns;
  int groups;
  int runs;
  int run_size;
  int unset_group_size;  // that an entry of -1 implies, or 0 if there may be none
};

struct Shared {
  int next[MAX_GROUPS];  // the place of each group's next column
  ItemScan<THREADS> scan;
};

// -1 for none.
__device__ int group_of(const Params& p, int column) {
  if (column >= p.columns) return -1;
  int64_t group = load_word<Index>(p.g_idx.row(blockIdx.x, column));
  if (group == -1 && p.unset_group_size > 0) group = column / p.unset_group_size;
  return group >= 0 && group < p.groups ? group : -1;
}

// Calls `use(column, place)` for each column, with -1 if it has no group, and moves `next` on.
template <typename Use>
__device__ void deal_places(const Params& p, int* next, Use use) {
  for (int first = 0; first < p.columns; first += WARP_SIZE) {
    const int column = first + lane_index(), group = group_of(p, column);
    const uint32_t peers = __match_any_sync(FULL_WARP, group);
    const int rank = __popc(peers & ((1u << lane_index()) - 1));
    const int place = group < 0 ? -1 : next[group] + rank;
    __syncwarp();
    if (group >= 0 && rank == 0) next[group] += __popc(peers);
    __syncwarp();
    if (column < p.columns) use(column, place);
  }
}

__device__ void fill(int32_t* entries, int count, int value) {
  for (int i = lane_index(); i < count; i += WARP_SIZE) store_word(entries + i, value);
  __syncwarp();
}

extern "C" __global__ void __launch_bounds__(THREADS)
    sort_columns(const __grid_constant__ Params p) {
  Shared& s = shared_memory<Shared>();
  int32_t* order = p.order.row(blockIdx.x);
  int32_t* run_groups = p.run_groups.row(blockIdx.x);
  const int num_places = p.runs * p.run_size;
  release_next_kernel();
  wait_for_prior_kernel();

  fill(s.next, p.groups, 0);
  deal_places(p, s.next, [](int, int) {});  // only counts
  scan_items(
      s.scan, p.groups, [&](int group) { return ceil_div(s.next[group], p.run_size); },
      [&](int group, int first_run, int) { s.next[group] = first_run * p.run_size; });

  fill(order, num_places, -1);
  fill(run_groups, p.runs, 0);
  bool has_lost_one = false;
  deal_places(p, s.next, [&](int column, int place) {
    store_word(p.places.row(blockIdx.x) + column, place);
    if (place < 0 || place >= num_places) {
      has_lost_one = true;
      return;
    }
    store_word(order + place, column);
    if (place % p.run_size == 0) store_word(run_groups + place / p.run_size, group_of(p, column));
  });
  __syncwarp();
  if (__any_sync(FULL_WARP, has_lost_one)) fill(run_groups, p.runs, -1);
}
