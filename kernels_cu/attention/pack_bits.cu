// Packs booleans eight to a byte along each row, or along each segment of one row, filling the last
// byte of each with zeros. A thread makes one byte. Memory bounds the speed.
//
// Constants: BIT_ORDER, HAS_SEGMENTS, VECTOR (booleans per load).

#include "common/ptx/sync.cuh"
#include "common/row_grid.cuh"
#include "common/segments.cuh"
#include "common/vector.cuh"

struct Params {
  Rows<const uint8_t> x;
  Rows<uint8_t> packed;
  Integers starts;
  Integers byte_starts;
  RowGrid rows;
  int64_t width;
  int64_t row_bytes;
  int num_segments;
};

__device__ uint8_t pack_byte(const uint8_t* row, int64_t first, int64_t end) {
  uint32_t byte = 0;
#pragma unroll
  for (int bit = 0; bit < 8; bit += VECTOR) {
    if (first + bit < 0 || first + bit >= end) break;
    const auto flags = load<VECTOR>(row + first + bit);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      byte |= (flags[i] != 0) << (BIT_ORDER == BitOrder::little ? bit + i : 7 - bit - i);
    }
  }
  return byte;
}

extern "C" __global__ void __launch_bounds__(THREADS) pack_bits(const __grid_constant__ Params p) {
  const int64_t thread = int64_t(blockIdx.x) * THREADS + threadIdx.x;
  const int64_t row = thread / p.row_bytes, byte = thread - row * p.row_bytes;
  release_next_kernel();
  wait_for_prior_kernel();
  if (row >= p.rows.num_rows) return;

  int64_t first = 8 * byte, end = p.width;
  if constexpr (HAS_SEGMENTS) {
    const int segment = segment_of(p.byte_starts, p.num_segments, byte);
    const bool is_used = byte < p.byte_starts[p.num_segments];
    first = p.starts[segment] + 8 * (byte - p.byte_starts[segment]);
    end = is_used ? min(end, p.starts[segment + 1]) : 0;
  }
  const RowIndex index = p.rows.locate(row);
  store_word(index.in(p.packed) + byte, pack_byte(index.in(p.x), first, end));
}
