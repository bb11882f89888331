// The chunked rule of chunk_pipeline.cuh on any GPU: each state warp multiplies on its own.

#include "recurrent/chunk_pipeline.cuh"

__device__ void publish_chunk() {}

__device__ void advance(Strip& strip, Chunk& chunk, int warp, float scale) {
  Square known[TOKEN_SQUARES] = {}, outputs[TOKEN_SQUARES] = {};  // (K S)^T and Q S
#pragma unroll
  for (int step = 0; step < KEY_SQUARES; ++step) {
    const Fragment state = strip.state.rounded<T>(step);
#pragma unroll
    for (int t = 0; t < TOKEN_SQUARES; ++t) {
      if (DELTA) mma<T>(known[t], state, chunk.qk.right(KEYS + t, step));
      mma<T>(outputs[t], chunk.qk.left(QUERIES + t, step), state);
    }
  }
  const Conversions convert = strip.change_unit(chunk);
  strip.decay(chunk, convert.decay);

  Fragment errors[TOKEN_SQUARES];  // E^T
#pragma unroll
  for (int t = 0; t < TOKEN_SQUARES; ++t) {
    const Fragment values = chunk.values.left_transposed(t, warp);
    const Square erased = known[t] * (by_column(chunk.erase + t * FRAGMENT) * convert.erase);
    errors[t] = DELTA ? (widened(values) + erased).rounded<T>() : values;
    outputs[t] = outputs[t] * (by_row(chunk.query + t * FRAGMENT) * convert.query);
  }
  Square writes[TOKEN_SQUARES] = {};
  for_triangle([&](int down, int across) {
    mma<T>(writes[down], errors[across], chunk.mixing.right(TO_WRITES + down, across));
    mma<T>(outputs[down], chunk.mixing.left(TO_OUTPUTS + down, across), errors[across]);
  });
#pragma unroll
  for (int t = 0; t < TOKEN_SQUARES; ++t) {
    const Fragment written = (writes[t] * convert.written).rounded<T>();
#pragma unroll
    for (int step = 0; step < KEY_SQUARES; ++step) {
      mma<T>(strip.state.part(step), written, chunk.qk.right_transposed(WRITING_KEYS + t, step));
    }
  }
  __syncwarp();
#pragma unroll
  for (int t = 0; t < TOKEN_SQUARES; ++t)
    chunk.values.put(t, warp, strip.watch((outputs[t] * (scale * convert.outputs)).rounded<T>()));
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    delta_chunked(const __grid_constant__ Params p) {
  wait_for_prior_kernel();
  run_chunks(p);
}
