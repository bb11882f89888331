// Joins the parts of the query tiles that an attention kernel split along their keys.
//
// The grid is (record, KV head, rows). A block takes a row at a time: its warps each merge some of
// the parts, then the first merges those. Latency bounds it, so a round's loads go out together.

#include "attention/splits.cuh"
#include "common/ptx/sync.cuh"

constexpr int WARPS = THREADS / WARP_SIZE;
constexpr int COLUMNS = 4;     // of one lane
constexpr int WARP_PARTS = 9;  // in a round: 36 in all, for the 33 workers of 8 heads on an H100
constexpr int ROUND_PARTS = WARPS * WARP_PARTS;
constexpr int FEW_PARTS = 4;  // so many a thread merges alone

struct Params {
  Splits splits;
  Output output;
};

struct Shared {
  State<COLUMNS> states[WARPS][WARP_SIZE];
  float lses[ROUND_PARTS];
};

// Merges this warp's share of the `count` parts from these on, which lie `stride` rows apart.
// Weights that come through shared memory keep the compiler from loading values one by one.
__device__ State<COLUMNS> merge_warp_parts(const float* values, const float* lses, uint32_t count,
                                           uint32_t stride) {
  float* round_lses = shared_memory<Shared>().lses;
  const uint32_t warp = threadIdx.x / WARP_SIZE;
  State<COLUMNS> merged;
  for (uint32_t first = 0; first < count; first += ROUND_PARTS) {
    State<COLUMNS> parts[WARP_PARTS + 1];
#pragma unroll
    for (int i = 0; i < WARP_PARTS; ++i) {
      const uint32_t part = min(first + i * WARPS + warp, count - 1);
      parts[i].values = load<COLUMNS>(values + part * stride * VALUE_DIM);
    }
    if (threadIdx.x < ROUND_PARTS) {
      const uint32_t part = first + threadIdx.x;
      round_lses[threadIdx.x] = part < count ? load_word<float>(lses + part * stride) : -infinity();
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < WARP_PARTS; ++i) parts[i].lse = round_lses[i * WARPS + warp];
    parts[WARP_PARTS] = merged;
    merged = merge(parts);
    if (first + ROUND_PARTS < count) __syncthreads();
  }
  return merged;
}

// Each thread takes some columns of one of the block's rows at a time, from all the parts.
__device__ void merge_few_parts(const Params& p, const SplitTile& split, uint32_t kv_head) {
  constexpr uint32_t ROW_THREADS = VALUE_DIM / COLUMNS;
  for (uint32_t i = threadIdx.x;; i += THREADS) {
    const uint32_t row = blockIdx.z + i / ROW_THREADS * gridDim.z,
                   column = i % ROW_THREADS * COLUMNS;
    if (row >= split.tile.num_rows) return;
    State<COLUMNS> parts[FEW_PARTS];
#pragma unroll
    for (int part = 0; part < FEW_PARTS; ++part) {
      if (part >= split.num_parts) continue;
      const uint32_t slot = split.first_slot + part;
      parts[part] = {load<COLUMNS>(p.splits.values.row(slot, kv_head, row) + column),
                     load_word<float>(p.splits.lses.row(slot, kv_head, row))};
    }
    p.output.write(p.output.place(split.tile, kv_head, row), column, merge(parts));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    merge_splits(const __grid_constant__ Params p) {
  const uint32_t kv_head = blockIdx.y, warp = threadIdx.x / WARP_SIZE,
                 lane = threadIdx.x % WARP_SIZE;
  auto& states = shared_memory<Shared>().states;
  release_next_kernel();
  wait_for_prior_kernel();

  const SplitTile split = p.splits.records[blockIdx.x];
  if (split.num_parts == 0) return;
  if (split.num_parts <= FEW_PARTS) return merge_few_parts(p, split, kv_head);
  for (uint32_t row = blockIdx.z; row < split.tile.num_rows; row += gridDim.z) {
    const float* values = p.splits.values.row(uint32_t(split.first_slot), kv_head, row);
    const float* lses = p.splits.lses.row(uint32_t(split.first_slot), kv_head, row);
    for (int start = 0; start < VALUE_DIM; start += WARP_SIZE * COLUMNS) {
      const int column = start + lane * COLUMNS;
      states[warp][lane] = merge_warp_parts(values + min(column, VALUE_DIM - COLUMNS), lses,
                                            split.num_parts, p.splits.lses.strides[0]);
      __syncthreads();
      if (warp == 0 && column < VALUE_DIM) {
        State<COLUMNS> parts[WARPS];
#pragma unroll
        for (int i = 0; i < WARPS; ++i) parts[i] = states[i][lane];
        p.output.write(p.output.place(split.tile, kv_head, row), column, merge(parts));
      }
    }
  }
}
