// Repacks a weight of 4-bit codes for the tensor cores, a thread per run of 32 codes.
//
// Word m of a run gets the codes that member m of an mma's group needs: 8p + 2m and 8p + 2m + 1 go
// to nibbles p and p + 4, where one shift and one mask find both. Scales and zero points are
// transposed, so that a tile's rows have theirs side by side.
//
// Constants: Scale, Zero, ALIGNMENT (of the rows of codes), MOVES_SCALES, HAS_ZEROS.

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"
#include "common/vector.cuh"

constexpr int RUN = 32, RUN_BYTES = 16;

struct Params {
  Rows<const uint8_t> values;  // [batch, row, byte]
  Rows<const Scale> scales;    // [batch, block of rows, group, 1]
  Rows<const Zero> zeros;
  Rows<uint8_t> new_values;
  Rows<Scale> new_scales;
  Rows<Zero> new_zeros;
  int rows;
  int row_runs;
  int block_rows;
  int group_size;
};

__device__ Vector<uint32_t, 4> repack(const uint8_t* run) {
  Vector<uint32_t, 4> words = {};
#pragma unroll
  for (int first = 0; first < RUN_BYTES; first += ALIGNMENT) {
    const auto bytes = load<ALIGNMENT>(run + first);
#pragma unroll
    for (int i = 0; i < ALIGNMENT; ++i) {
      const int pair = (first + i) / 4, member = (first + i) % 4;
      words[member] |= ((bytes[i] & 0xFu) | uint32_t(bytes[i] >> 4) << 16) << 4 * pair;
    }
  }
  return words;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    prepare_weight(const __grid_constant__ Params p) {
  const int64_t index = int64_t(blockIdx.x) * THREADS + threadIdx.x;
  const int batch = blockIdx.y, row = index / p.row_runs, run = index % p.row_runs;
  release_next_kernel();
  wait_for_prior_kernel();
  if (row >= p.rows) return;

  store(reinterpret_cast<uint32_t*>(p.new_values.row(batch, row) + run * RUN_BYTES),
        repack(p.values.row(batch, row) + run * RUN_BYTES));
  if (!MOVES_SCALES || row % p.block_rows != 0) return;
  const int block = row / p.block_rows, end_group = ceil_div((run + 1) * RUN, p.group_size);
  for (int group = ceil_div(run * RUN, p.group_size); group < end_group; ++group) {
    store(p.new_scales.row(batch, block, group), load<1>(p.scales.row(batch, block, group)));
    if (HAS_ZEROS) {
      store(p.new_zeros.row(batch, block, group), load<1>(p.zeros.row(batch, block, group)));
    }
  }
}
