// The chunked rule of chunk_pipeline.cuh on Hopper: the state warps are one warpgroup, which reads
// a chunk's matrices once for all its 64 columns. All products are transposed, so that what depends
// on the state stays in registers as their left side.

#include "common/ptx/tma.cuh"
#include "common/ptx/wgmma.cuh"
#include "recurrent/chunk_pipeline.cuh"

static_assert(BLOCK_COLUMNS == WGMMA_M && !PER_CHANNEL);

// Squares side by side are the accumulators of a wgmma.
template <int N>
__device__ auto& sums_of(Square (&squares)[N]) {
  return reinterpret_cast<float (&)[N * Square::ENTRIES]>(squares);
}

// Goes between making the left sides of products and starting them.
template <int N>
__device__ void release(Operand (&operands)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin_registers(operands[i].elements);
  wgmma_fence();
}

template <int N>
__device__ void await(Square (&sums)[N]) {
  wgmma_wait<0>();
  pin_registers(sums_of(sums));
}

// Starts sums = left tile^T, for the tile's first two matrices.
template <int STEPS, typename Tile>
__device__ void start_product(Square (&sums)[2 * TOKEN_SQUARES], Operand (&left)[STEPS],
                              const Tile& tile) {
  const MatrixDescriptor first = k_major<Tile::SWIZZLE>(&tile);
  release(left);
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const int byte = step * WGMMA_K_BYTES;
    const int offset = byte / Tile::SWIZZLE * Tile::PANEL_BYTES + byte % Tile::SWIZZLE;
    wgmma<T>(sums_of(sums), left[step].elements, first + offset, step > 0);
  }
  wgmma_commit();
}

// Starts S^T += written K.
template <typename Tile>
__device__ void start_update(Strip& strip, Operand (&written)[TOKEN_SQUARES], const Tile& qk) {
  const MatrixDescriptor first = mn_major<Tile::SWIZZLE>(&qk, Tile::PANEL_BYTES);
  pin_registers(sums_of(strip.squares));
  release(written);
#pragma unroll
  for (int t = 0; t < TOKEN_SQUARES; ++t) {
    const int offset = (KEYS + t) * SIDE * Tile::SWIZZLE;
    wgmma<T, T, true>(sums_of(strip.squares), written[t].elements, first + offset);
  }
  wgmma_commit();
}

__device__ void publish_chunk() { fence_async_shared(); }

__device__ void advance(Strip& strip, Chunk& chunk, int warp, float scale) {
  Operand state[KEY_SQUARES];
  Square recalled[2 * TOKEN_SQUARES];  // (K S)^T and (Q S)^T
#pragma unroll
  for (int step = 0; step < KEY_SQUARES; ++step) state[step] = strip.squares[step].rounded();
  start_product(recalled, state, chunk.qk);

  Square values[TOKEN_SQUARES], erase[TOKEN_SQUARES];
#pragma unroll
  for (int t = 0; t < TOKEN_SQUARES; ++t) {
    values[t] = widened(chunk.values.left_transposed(t, warp));
    erase[t] = by_column(chunk.erase + t * SIDE);
  }
  // Always true. Without a branch, ptxas moves the decay past the waits and copies the state.
  if (chunk.decay[0] != -1.0f) strip.decay(chunk);
  await(recalled);

  Operand errors[TOKEN_SQUARES];    // E^T
  Square mixed[2 * TOKEN_SQUARES];  // its products with to_writes and to_outputs
#pragma unroll
  for (int t = 0; t < TOKEN_SQUARES; ++t) {
    errors[t] = (DELTA ? values[t] + recalled[KEYS + t] * erase[t] : values[t]).rounded();
  }
  start_product(mixed, errors, chunk.mixing);
  await(mixed);

  Operand written[] = {mixed[TO_WRITES].rounded(), mixed[TO_WRITES + 1].rounded()};
  start_update(strip, written, chunk.qk);
#pragma unroll
  for (int t = 0; t < TOKEN_SQUARES; ++t) {
    const Square earlier = recalled[QUERIES + t] * by_column(chunk.query + t * SIDE);
    const Operand outputs = strip.watch(((mixed[TO_OUTPUTS + t] + earlier) * scale).rounded());
    stmatrix<true>(chunk.values.quarter_row(t, warp, false), outputs.elements);
  }
  await(strip.squares);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    delta_chunked_sm90(const __grid_constant__ Params p) {
  wait_for_prior_kernel();
  run_chunks(p);
}
