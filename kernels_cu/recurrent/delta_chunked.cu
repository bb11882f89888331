// The chunked rule of chunk_pipeline.cuh on any GPU: each state warp multiplies on its own.

#include "recurrent/chunk_pipeline.cuh"

__device__ void publish_chunk() {}

__device__ void advance(Strip& strip, Chunk& chunk, int warp, float scale) {
  Square known[TOKEN_SQUARES], outputs[TOKEN_SQUARES];  // (K S)^T and Q S
#pragma unroll
  for (int step = 0; step < KEY_SQUARES; ++step) {
    const Operand state = strip.squares[step].rounded();
#pragma unroll
    for (int t = 0; t < TOKEN_SQUARES; ++t) {
      if (DELTA) known[t].add_product(state, chunk.qk.right(KEYS + t, step));
      outputs[t].add_product(chunk.qk.left(QUERIES + t, step), state);
    }
  }
  strip.decay(chunk);

  Operand errors[TOKEN_SQUARES];  // E^T
#pragma unroll
  for (int t = 0; t < TOKEN_SQUARES; ++t) {
    const Operand values = chunk.values.left_transposed(t, warp);
    const Square erased = known[t] * by_column(chunk.erase + t * SIDE);
    errors[t] = DELTA ? (widened(values) + erased).rounded() : values;
    outputs[t] = outputs[t] * by_row(chunk.query + t * SIDE);
  }
  Square writes[TOKEN_SQUARES];
  for_triangle([&](int down, int across) {
    writes[down].add_product(errors[across], chunk.mixing.right(TO_WRITES + down, across));
    outputs[down].add_product(chunk.mixing.left(TO_OUTPUTS + down, across), errors[across]);
  });
#pragma unroll
  for (int t = 0; t < TOKEN_SQUARES; ++t) {
    const Operand written = writes[t].rounded();
#pragma unroll
    for (int step = 0; step < KEY_SQUARES; ++step) {
      strip.squares[step].add_product(written, chunk.qk.right_transposed(WRITING_KEYS + t, step));
    }
  }
  __syncwarp();
#pragma unroll
  for (int t = 0; t < TOKEN_SQUARES; ++t)
    chunk.values.put(t, warp, strip.watch((outputs[t] * scale).rounded()));
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    delta_chunked(const __grid_constant__ Params p) {
  wait_for_prior_kernel();
  run_chunks(p);
}
