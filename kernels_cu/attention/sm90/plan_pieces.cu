// Fills the queues of queues.cuh from lengths that the host never sees. One block.
//
// Requests with longer pieces come first, to within a factor of two. A request whose query tiles
// would each be a large share of all the work has their keys split.
//
// Further constant: MIN_PART_KEY_TILES, the fewest tiles of keys in a part.

#include "attention/sm90/queues.cuh"
#include "common/ptx/sync.cuh"
#include "common/reduce.cuh"
#include "common/scan.cuh"

constexpr int MAX_FEW_ROWS = 64;  // what one warpgroup takes
constexpr int LENGTH_CLASSES = WARP_SIZE;

struct Params {
  Problem problem;
  Queues work;
  SplitTile* records;
  int num_slots;
  int section_keys;  // how many keys and values of one head may be in L2 together
};

// Entries in the high word and pieces in the low one, so that one atomic claims both.
using Counts = uint64_t;

struct Shared {
  Counts counts[NUM_QUEUES][LENGTH_CLASSES];
  int64_t warp_steps[THREADS / WARP_SIZE];
  int slots_used;
};

struct Load {
  Request request;
  int num_keys;  // that any of its queries sees
  int query_tiles;
  int key_tiles;  // of its longest query tile, about

  __device__ Load(const Problem& p, int index) : request(p.request(index)) {
    num_keys = p.keys_of_any(request, request.tokens).size();
    query_tiles = p.num_query_tiles<TILE_ROWS>(request);
    const int64_t window = int64_t(p.window_left) + p.window_right + TILE_ROWS;
    key_tiles = max(ceil_div(int(min(int64_t(num_keys), window)), TILE_KEYS), 1);
  }

  __device__ int64_t steps() const { return int64_t(query_tiles) * key_tiles; }

  // Rounding down keeps all split tiles together within the slots.
  __device__ int parts(int64_t all_steps, int num_slots) const {
    const int share = int64_t(key_tiles) * num_slots / max(all_steps, int64_t(1));
    return max(min(share, key_tiles / MIN_PART_KEY_TILES), 1);
  }
};

// Calls `visit` with each request's queue and entry, having added it to its class's counts.
template <typename Visit>
__device__ void count_entries(const Params& params, const Load& own, int64_t all_steps,
                              Visit visit) {
  const Problem& p = params.problem;
  for (int index = threadIdx.x; index < p.num_requests; index += THREADS) {
    const Load load = index < THREADS ? own : Load(p, index);
    if (load.query_tiles == 0) continue;
    const int parts = load.parts(all_steps, params.num_slots);
    const int pieces = load.query_tiles * parts * p.num_kv_heads;
    const int rows = load.request.tokens.size() * p.output.group.value;
    const int queue = rows > MAX_FEW_ROWS ? MANY_ROWS : FEW_ROWS;
    Counts& counts = shared_memory<Shared>().counts[queue][__clz(load.key_tiles / parts)];
    const Counts before = atomicAdd(&counts, Counts(1) << 32 | pieces);
    const int sections =
        ceil_div(p.num_kv_heads, max(params.section_keys / (load.num_keys + 1), 1));
    const int section_heads = ceil_div(p.num_kv_heads, sections);
    const Entry entry = {load.request, int(before), int(before) + pieces, section_heads, parts};
    visit(queue, int(before >> 32), entry, load.query_tiles);
  }
}

// By one warp. Replaces each class's counts with those of all the classes before it.
__device__ Queue accumulate(Counts (&counts)[LENGTH_CLASSES]) {
  const int lane = lane_index();
  const Counts through = scan_lanes(counts[lane]);
  counts[lane] = through - counts[lane];
  const Counts all = __shfl_sync(FULL_WARP, through, WARP_SIZE - 1);
  return {0, int(all), int(all >> 32)};
}

extern "C" __global__ void __launch_bounds__(THREADS)
    plan_pieces(const __grid_constant__ Params params) {
  const Problem& p = params.problem;
  Shared& shared = shared_memory<Shared>();
  const int warp = threadIdx.x / WARP_SIZE, lane = lane_index();
  if (warp < NUM_QUEUES) shared.counts[warp][lane] = 0;
  if (threadIdx.x == 0) shared.slots_used = 0;
  release_next_kernel();
  wait_for_prior_kernel();

  for (int i = threadIdx.x; i < record_of(params.num_slots); i += THREADS) params.records[i] = {};
  const Load own(p, min(int(threadIdx.x), p.num_requests - 1));
  int64_t steps = 0;
  for (int index = threadIdx.x; index < p.num_requests; index += THREADS) {
    steps += (index < THREADS ? own : Load(p, index)).steps();
  }
  const int64_t all_steps = reduce_row<THREADS>(steps, Sum{}, shared.warp_steps);

  count_entries(params, own, all_steps, [](auto...) {});
  __syncthreads();
  if (warp < NUM_QUEUES) {
    const Queue queue = accumulate(shared.counts[warp]);
    if (lane == 0) params.work.queues[warp] = queue;
  }
  __syncthreads();
  count_entries(params, own, all_steps, [&](int queue, int place, Entry entry, int query_tiles) {
    if (entry.parts > 1)
      entry.first_slot = atomicAdd(&shared.slots_used, query_tiles * entry.parts);
    params.work.entries[queue * p.num_requests + place] = entry;
  });
}
