// The reduction of split-KV: joins the parts of the query tiles that were split along their keys.
//
// The grid is (record, KV head, some more), and a tile is dealt out among the blocks of all its
// records. Latency bounds the speed, so a round's loads go out together.

#include "attention/splits.cuh"
#include "common/ptx/sync.cuh"

constexpr int WARPS = THREADS / WARP_SIZE;
constexpr int COLUMNS = RESULT_COLUMNS;  // of one lane
constexpr int WARP_PARTS = 9;  // in a round: 36 in all, for the 33 workers of 8 heads on an H100
constexpr int ROUND_PARTS = WARPS * WARP_PARTS;
constexpr int THREAD_PARTS = 4;  // in a round of a thread that merges alone
constexpr int RUN_COLUMNS = WARP_SIZE * COLUMNS;
constexpr int ROW_RUNS = ceil_div(VALUE_DIM, RUN_COLUMNS);

struct Params {
  Splits splits;
  Output output;
};

struct Shared {
  State<COLUMNS> states[WARPS][WARP_SIZE];
  Mass masses[ROUND_PARTS];
};

// Merges this warp's share of the `count` parts from these on, which lie `stride` rows apart.
// Weights that come through shared memory keep the compiler from loading values one by one.
__device__ State<COLUMNS> merge_warp_parts(const float* values, const Mass* masses, uint32_t count,
                                           uint32_t stride) {
  Mass* round_masses = shared_memory<Shared>().masses;
  const uint32_t warp = threadIdx.x / WARP_SIZE;
  State<COLUMNS> merged;
  for (uint32_t first = 0; first < count; first += ROUND_PARTS) {
    State<COLUMNS> parts[WARP_PARTS + 1];
#pragma unroll
    for (int i = 0; i < WARP_PARTS; ++i) {
      const uint32_t part = min(first + i * WARPS + warp, count - 1);
      parts[i].values = load<COLUMNS>(values + part * stride * PART_COLUMNS);
    }
    if (threadIdx.x < ROUND_PARTS) {
      const uint32_t part = first + threadIdx.x;
      round_masses[threadIdx.x] = part < count ? load_word<Mass>(masses + part * stride) : Mass{};
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < WARP_PARTS; ++i) parts[i].mass = round_masses[i * WARPS + warp];
    parts[WARP_PARTS] = merged;
    merged = merge(parts);
    if (first + ROUND_PARTS < count) __syncthreads();
  }
  return merged;
}

// The blocks that share a tile.
struct Team {
  uint32_t own;
  uint32_t size;
};

// For few parts. Each thread takes some columns of a row at a time, from all the parts.
__device__ void merge_by_threads(const Params& p, const SplitTile& split, Team team) {
  constexpr uint32_t ROW_THREADS = PART_COLUMNS / COLUMNS;
  const uint32_t kv_head = blockIdx.y;
  for (uint32_t i = threadIdx.x;; i += THREADS) {
    const uint32_t row = team.own + i / ROW_THREADS * team.size, column = i % ROW_THREADS * COLUMNS;
    if (row >= split.tile.num_rows) return;
    State<COLUMNS> merged;
#pragma unroll 1
    for (int first = 0; first < split.num_parts; first += THREAD_PARTS) {
      State<COLUMNS> parts[THREAD_PARTS + 1];
#pragma unroll
      for (int part = 0; part < THREAD_PARTS; ++part) {
        if (first + part >= split.num_parts) continue;
        parts[part] = p.splits.read<COLUMNS>(split.first_slot + first + part, kv_head, row, column);
      }
      parts[THREAD_PARTS] = merged;
      merged = merge(parts);
    }
    p.output.write(p.output.place(split.tile, kv_head, row), column, merged);
  }
}

// For many. The block takes a run of a row's columns at a time: its warps each merge some of the
// parts, then the first merges those.
__device__ void merge_by_warps(const Params& p, const SplitTile& split, Team team) {
  const uint32_t kv_head = blockIdx.y, slot = split.first_slot;
  const uint32_t warp = threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE;
  auto& states = shared_memory<Shared>().states;
  for (uint32_t run = team.own; run < split.tile.num_rows * ROW_RUNS; run += team.size) {
    const uint32_t row = run / ROW_RUNS;
    const int column = run % ROW_RUNS * RUN_COLUMNS + lane * COLUMNS;
    const float* values =
        p.splits.values.row(slot, kv_head, row) + min(column, PART_COLUMNS - COLUMNS);
    const Rows<float>& masses = p.splits.masses;
    states[warp][lane] =
        merge_warp_parts(values, reinterpret_cast<Mass*>(masses.row(slot, kv_head, row)),
                         split.num_parts, masses.strides[0] >> 1);
    __syncthreads();
    if (warp == 0 && column < VALUE_DIM) {
      State<COLUMNS> parts[WARPS];
#pragma unroll
      for (int i = 0; i < WARPS; ++i) parts[i] = states[i][lane];
      p.output.write(p.output.place(split.tile, kv_head, row), column, merge(parts));
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    merge_splits(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_prior_kernel();

  const SplitTile split = p.splits.records[blockIdx.x];
  if (split.num_parts == 0) return;
  const Team team = {split.copy * gridDim.z + blockIdx.z, split.num_copies * gridDim.z};
  // Whichever takes fewer rounds. Threads that merge alone take WARPS runs at once.
  const int thread_rounds = ceil_div(split.num_parts, THREAD_PARTS);
  if (thread_rounds <= WARPS && (thread_rounds - 1) * team.size < split.tile.num_rows * ROW_RUNS) {
    merge_by_threads(p, split, team);
  } else {
    merge_by_warps(p, split, team);
  }
}
