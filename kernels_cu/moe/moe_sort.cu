// A stable counting sort of the tokens' choices by expert, in one launch.
//
// Each block places one stretch of the choices, but first counts them all for itself. That is far
// less work than the products that follow, and no block has to wait for another. Latency bounds
// the speed.
//
// Constants: MAX_EXPERTS, and those of moe/choices.cuh.

#include "common/ptx/sync.cuh"
#include "common/segments.cuh"
#include "common/warp.cuh"
#include "moe/choices.cuh"
#include "moe/tile_list.cuh"

// fused_moe leaves counts, choices and block_experts null.
struct Params {
  Choices experts;
  int stretch;  // choices per block
  int block_size;
  int capacity;  // rows per expert, or -1 for as many as it needs
  int num_rows;
  int* counts;         // [expert]
  int* offsets;        // [expert + 1]
  int* rows;           // [choice]
  int* choices;        // [row]
  int* tokens;         // [row]
  int* block_experts;  // [row / block_size]
  TileList lists[2];
};

struct Shared {
  int counts[MAX_EXPERTS];
  int placed[MAX_EXPERTS];  // how many choices come before those that the block places next
  int starts[MAX_EXPERTS];
  ItemScan<THREADS> scan;
};

constexpr int LOADS_IN_FLIGHT = 8;

__device__ void add_counts(const Choices& experts, int begin, int end, int* counts) {
  for (int first = begin + threadIdx.x; first < end; first += LOADS_IN_FLIGHT * THREADS) {
    int found[LOADS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; ++i) found[i] = experts[min(first + i * THREADS, end - 1)];
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      if (first + i * THREADS < end && found[i] >= 0) atomicAdd(counts + found[i], 1);
    }
  }
}

// Fills in the arrays of Shared, and gives the end of the last expert's rows.
__device__ int count_and_lay_out(const Params& p, Shared& s, int begin) {
  add_counts(p.experts, 0, begin, s.placed);
  add_counts(p.experts, begin, p.experts.count, s.counts);
  __syncthreads();
  const auto rows_of = [&](int expert) {
    const int count = s.counts[expert] += s.placed[expert];
    return p.capacity >= 0 ? p.capacity : ceil_div(count, p.block_size) * p.block_size;
  };
  return scan_items(s.scan, p.experts.num_indices, rows_of,
                    [&](int expert, int start, int) { s.starts[expert] = start; });
}

// How many earlier choices have the same expert. The warps take turns, which keeps the order.
__device__ int take_rank(Shared& s, int expert, int num_warps) {
  const uint32_t peers = __match_any_sync(FULL_WARP, expert);
  const int peers_before = __popc(peers & ((1u << lane_index()) - 1));
  int placed = 0;
  for (int warp = 0; warp < num_warps; ++warp) {
    if (warp == threadIdx.x / WARP_SIZE && expert >= 0 && peers_before == 0) {
      placed = s.placed[expert];
      s.placed[expert] = placed + __popc(peers);
    }
    __syncthreads();
  }
  return __shfl_sync(FULL_WARP, placed, __ffs(peers) - 1) + peers_before;
}

__device__ void place_choices(const Params& p, Shared& s, int begin, int end) {
  for (int first = begin; first < end; first += THREADS) {
    const int choice = first + threadIdx.x;
    const int expert = choice < end ? p.experts[choice] : -1;
    const int rank = take_rank(s, expert, ceil_div(min(end - first, THREADS), WARP_SIZE));
    const bool is_kept = expert >= 0 && (p.capacity < 0 || rank < p.capacity);
    const int row = is_kept ? s.starts[expert] + rank : -1;
    if (choice < end) store_word(p.rows + choice, row);
    if (is_kept && p.choices) store_word(p.choices + row, choice);
    if (is_kept) store_word(p.tokens + row, p.experts.token(choice));
  }
}

// Marks the rows that no choice has, and says whose each block of rows is.
__device__ void label_rows(const Params& p, const Shared& s) {
  for (int row = blockIdx.x * THREADS + threadIdx.x; row < p.num_rows; row += gridDim.x * THREADS) {
    const int expert = segment_of(s.starts, p.experts.num_indices, row);
    const bool is_real = row - s.starts[expert] < s.counts[expert];
    if (!is_real) {
      store_word(p.tokens + row, -1);
      store_word(p.choices + row, p.experts.count);
    }
    if (row % p.block_size == 0) {
      store_word(p.block_experts + row / p.block_size, is_real ? expert : -1);
    }
  }
}

__device__ void describe_experts(const Params& p, const Shared& s, int rows_end) {
  const int num_experts = p.experts.num_indices;
  for (int expert = threadIdx.x; expert < num_experts; expert += THREADS) {
    if (p.counts) store_word(p.counts + expert, s.counts[expert]);
    store_word(p.offsets + expert, s.starts[expert]);
  }
  if (threadIdx.x == 0) store_word(p.offsets + num_experts, rows_end);
  for (const TileList& list : p.lists) {
    list.write(num_experts,
               [&](int expert) { return RowTile{expert, 0, s.starts[expert], s.counts[expert]}; });
  }
}

// The grid has one block more than there are stretches. That one describes the experts.
extern "C" __global__ void __launch_bounds__(THREADS) moe_sort(const __grid_constant__ Params p) {
  Shared& s = shared_memory<Shared>();
  for (int expert = threadIdx.x; expert < p.experts.num_indices; expert += THREADS) {
    s.counts[expert] = s.placed[expert] = 0;
  }
  __syncthreads();
  release_next_kernel();
  wait_for_prior_kernel();

  const int begin = min(int(blockIdx.x) * p.stretch, p.experts.count);
  const int rows_end = count_and_lay_out(p, s, begin);
  place_choices(p, s, begin, min(begin + p.stretch, p.experts.count));
  if (p.choices) label_rows(p, s);
  if (blockIdx.x == gridDim.x - 1) describe_experts(p, s, rows_end);
}
