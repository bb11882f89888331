// Readies grouped_linear. The first block lists the tiles. Any others each look at a warp's worth
// of the result's rows, and fill with zeros those that no product will write.
//
// A group is rows offsets[g] to offsets[g + 1] of the only batch, or if IS_MASKED the first
// counts[g] rows of batch g.
//
// Constants: Out, OUT_VECTOR, IS_MASKED.

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"
#include "common/segments.cuh"
#include "common/warp.cuh"
#include "moe/tile_list.cuh"

struct Params {
  Integers bounds;  // the offsets, or the counts
  Integers weight_indices;
  int num_groups;
  int num_weights;
  Rows<Out> out;  // [batch, token, output]
  int batches;
  int tokens;
  int outputs;
  TileList list;
};

// Rows past the array's end are cut off. A group that starts outside the array, or reaches past its
// end while later groups do not, is empty: its rows could be another's.
__device__ RowTile rows_of_group(const Params& p, int group) {
  const int64_t begin = IS_MASKED ? 0 : p.bounds[group];
  const int64_t given_end = p.bounds[IS_MASKED ? group : group + 1];
  const int64_t end = min(given_end, int64_t(p.tokens));
  const int64_t weight = p.weight_indices.data ? p.weight_indices[group] : group;
  if (weight < 0 || weight >= p.num_weights || begin < 0 || end <= begin) return {};
  if (!IS_MASKED && given_end > end && given_end > p.bounds[p.num_groups]) return {};
  return {int(weight), IS_MASKED ? group : 0, int(begin), int(end - begin)};
}

__device__ bool is_written(const Params& p, int batch, int token) {
  if (p.num_groups == 0) return false;
  const RowTile rows =
      rows_of_group(p, IS_MASKED ? batch : segment_of(p.bounds, p.num_groups, token));
  return token >= rows.first_token && token - rows.first_token < rows.tokens;
}

__device__ void clear_unwritten(const Params& p, int first_row) {
  const int own_row = first_row + lane_index();
  const bool is_unwritten =
      own_row < p.batches * p.tokens && !is_written(p, own_row / p.tokens, own_row % p.tokens);
  for (uint32_t lanes = __ballot_sync(FULL_WARP, is_unwritten); lanes; lanes &= lanes - 1) {
    const int row = first_row + __ffs(lanes) - 1;
    Out* out = p.out.row(row / p.tokens, row % p.tokens);
    for (int i = threadIdx.x * OUT_VECTOR; i < p.outputs; i += THREADS * OUT_VECTOR) {
      store(out + i, Vector<Out, OUT_VECTOR>{});
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    list_groups(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_prior_kernel();
  if (blockIdx.x == 0) {
    p.list.write(p.num_groups, [&](int group) { return rows_of_group(p, group); });
  } else {
    clear_unwritten(p, (blockIdx.x - 1) * WARP_SIZE);
  }
}
