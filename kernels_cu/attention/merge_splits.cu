// Joins the parts of the query tiles that an attention kernel split along their keys.
//
// The grid is (record, KV head, rows). A block takes a row at a time: its warps each merge some of
// the parts, then the first merges those. Latency bounds it, so all loads go out at once.

#include "attention/splits.cuh"
#include "common/ptx/sync.cuh"

constexpr int WARPS = THREADS / WARP_SIZE;
constexpr int COLUMNS = 4;  // of one lane
constexpr int PARTS_IN_FLIGHT = 9;

struct Params {
  Splits splits;
  Output output;
};

struct Shared {
  State<COLUMNS> states[WARPS][WARP_SIZE];
};

extern "C" __global__ void __launch_bounds__(THREADS)
    merge_splits(const __grid_constant__ Params p) {
  const int kv_head = blockIdx.y, warp = threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE;
  auto& states = shared_memory<Shared>().states;
  release_next_kernel();
  wait_for_prior_kernel();

  const SplitTile split = p.splits.records[blockIdx.x];
  if (split.num_parts == 0) return;
  const int warp_parts = ceil_div(split.num_parts - warp, WARPS);
  for (int row = blockIdx.z; row < split.tile.num_rows; row += gridDim.z) {
    for (int start = 0; start < VALUE_DIM; start += WARP_SIZE * COLUMNS) {
      const int column = start + lane * COLUMNS;
      const auto read_part = [&](int i) {
        return p.splits.read<COLUMNS>(split.first_slot + i * WARPS + warp, kv_head, row, column);
      };
      const int count = column < VALUE_DIM ? warp_parts : 0;
      states[warp][lane] = merge_loaded<COLUMNS, PARTS_IN_FLIGHT>(count, read_part);
      __syncthreads();
      if (warp == 0 && column < VALUE_DIM) {
        const auto merged =
            merge_loaded<COLUMNS, WARPS>(WARPS, [&](int i) { return states[i][lane]; });
        p.output.write(p.output.place(split.tile, kv_head, row), column, merged);
      }
      __syncthreads();
    }
  }
}
