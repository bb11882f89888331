// Gives a lossless weight back, in any float dtype. A block takes a row, and a quad a run.
//
// Constants: T (of the result), Stored (uint8_t, or the dtype of a weight that was kept as it is).

#include "common/ptx/sync.cuh"
#include "common/row_grid.cuh"
#include "quant/lossless/format.cuh"

using namespace lossless;

struct Params {
  Rows<const Stored> values;
  Rows<const int> headers;
  EscapeList list;
  Rows<T> y;
  RowGrid rows;
  int width;
};

// A conversion would lose the bits of a NaN.
template <typename Half>
__device__ void put(T* y, Vector<Half, 1> weight) {
  if constexpr (is_same<Half, T>) {
    store(y, weight);
  } else {
    store(y, from_floats<T>(to_floats(weight)));
  }
}

__device__ inline void unpack(T* y, const uint8_t* bytes, const int* header, const Params& p) {
  const uint32_t member = threadIdx.x % MEMBERS;
  RowDecoder decoder = RowDecoder::from(header);
  for (int k = threadIdx.x / MEMBERS * RUN; k < p.width; k += THREADS / MEMBERS * RUN) {
    uint32_t pairs[4];
    decoder.widen(pairs, [&](uint32_t byte) { return bytes + byte; }, k, member);
    decoder.restore(pairs, p.list, k, member);
#pragma unroll
    for (int i = 0; i < MEMBER_BYTES; ++i) {
      put<bfloat16>(y + k + i / 2 * 8 + 2 * member + i % 2, {uint16_t(pairs[i / 2] >> i % 2 * 16)});
    }
  }
}

template <typename Half>
__device__ void unpack(T* y, const Half* weights, const int*, const Params& p) {
  for (int i = threadIdx.x; i < p.width; i += THREADS) put(y + i, load<1>(weights + i));
}

extern "C" __global__ void __launch_bounds__(THREADS)
    unpack_rows(const __grid_constant__ Params p) {
  const RowIndex index = p.rows.locate(blockIdx.x);
  wait_for_prior_kernel();
  unpack(index.in(p.y), index.in(p.values), index.in(p.headers), p);
}
