// The chunked rule of chunk_pipeline.cuh on Hopper: the state warps are one warpgroup, which reads
// a chunk's matrices once for all its 64 columns. All products are transposed, so that what depends
// on the state stays in registers as their left side.

#include "common/ptx/tma.cuh"
#include "common/warpgroup_mma.cuh"
#include "recurrent/chunk_pipeline.cuh"

static_assert(BLOCK_COLUMNS == WGMMA_M && !PER_CHANNEL && KEYS == 0);

// Starts sums = left tile^T, or if the tile IS_TRANSPOSED, sums += left tile.
template <bool IS_TRANSPOSED = false, typename Sums, int STEPS, typename Tile>
__device__ void start_product(Sums& sums, Fragment (&left)[STEPS], const Tile& tile) {
  const TileOperand<Tile, IS_TRANSPOSED> right(tile);
  if (IS_TRANSPOSED) pin_registers(sums);
  pin_registers(left);
  wgmma_fence();
  warpgroup_mma<STEPS, T>(sums, left, right, IS_TRANSPOSED);
  wgmma_commit();
}

template <typename Sums>
__device__ void await(Sums& sums) {
  wgmma_wait<0>();
  pin_registers(sums);
}

__device__ void publish_chunk() { fence_async_shared(); }

__device__ void advance(Strip& strip, Chunk& chunk, int warp, float scale) {
  Fragment state[KEY_SQUARES];
  Accumulator<2 * CHUNK> recalled = {};  // (K S)^T and (Q S)^T
#pragma unroll
  for (int step = 0; step < KEY_SQUARES; ++step) state[step] = strip.state.rounded<T>(step);
  start_product(recalled, state, chunk.qk);

  const Conversions convert = strip.change_unit(chunk);
  Square values[TOKEN_SQUARES], erase[TOKEN_SQUARES];
#pragma unroll
  for (int t = 0; t < TOKEN_SQUARES; ++t) {
    values[t] = widened(chunk.values.left_transposed(t, warp));
    erase[t] = by_column(chunk.erase + t * FRAGMENT) * convert.erase;
  }
  // Always true. Without a branch, ptxas moves the decay past the waits and copies the state.
  if (chunk.decay[0] != -1.0f) strip.decay(chunk, convert.decay);
  await(recalled);

  Fragment errors[TOKEN_SQUARES];     // E^T
  Accumulator<2 * CHUNK> mixed = {};  // its products with to_writes and to_outputs
#pragma unroll
  for (int t = 0; t < TOKEN_SQUARES; ++t) {
    errors[t] = (DELTA ? values[t] + recalled.part(KEYS + t) * erase[t] : values[t]).rounded<T>();
  }
  start_product(mixed, errors, chunk.mixing);
  await(mixed);

  Fragment written[] = {(mixed.part(TO_WRITES) * convert.written).rounded<T>(),
                        (mixed.part(TO_WRITES + 1) * convert.written).rounded<T>()};
  start_product<true>(strip.state, written, chunk.qk);  // S^T += written K
#pragma unroll
  for (int t = 0; t < TOKEN_SQUARES; ++t) {
    const Square query = by_column(chunk.query + t * FRAGMENT) * convert.query;
    const Square sums = mixed.part(TO_OUTPUTS + t) + recalled.part(QUERIES + t) * query;
    const Fragment outputs = strip.watch((sums * (scale * convert.outputs)).rounded<T>());
    stmatrix<true>(chunk.values.quarter_row(t, warp, false), outputs.elements);
  }
  await(strip.state);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    delta_chunked_sm90(const __grid_constant__ Params p) {
  wait_for_prior_kernel();
  run_chunks(p);
}
