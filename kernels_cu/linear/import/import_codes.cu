// Rewrites a checkpoint's codes as signed ones, row by row. A thread makes one byte.
// It runs once for a weight, so it is plain rather than quick.
//
// Constants: STORED_BITS (of a result's code), Stored (holds them), and those of checkpoint.cuh.

#include "common/ptx/sync.cuh"
#include "linear/import/checkpoint.cuh"

constexpr int BYTE_CODES = 8 / STORED_BITS;

struct Params {
  Checkpoint checkpoint;
  Rows<const int32_t> order;  // null, or the checkpoint's column for each of the result's
  Rows<Stored> values;
  int row_bytes;
};

__device__ uint8_t make_byte(const Params& p, int feature, int byte) {
  if constexpr (SOURCE == Source::wint2) {
    return load_word<uint8_t>(p.checkpoint.qweight.row(blockIdx.y, byte) + feature);
  }
  uint8_t packed = 0;
#pragma unroll
  for (int i = 0; i < BYTE_CODES; ++i) {
    int column = byte * BYTE_CODES + i;
    if (p.order)
      column =
          max(load_word<int32_t>(p.order.row(blockIdx.y) + column), 0);  // any will do for padding
    const int code = p.checkpoint.code(feature, column) - MIDDLE_CODE;
    packed |= (code & ((1 << STORED_BITS) - 1)) << i * STORED_BITS;
  }
  return packed;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    import_codes(const __grid_constant__ Params p) {
  const int64_t thread = int64_t(blockIdx.x) * THREADS + threadIdx.x;
  const int feature = thread / p.row_bytes, byte = thread % p.row_bytes;
  release_next_kernel();
  wait_for_prior_kernel();
  if (feature >= p.checkpoint.features) return;
  store_word(p.values.row(blockIdx.y, feature) + byte, make_byte(p, feature, byte));
}
