// A block that holds whole rows of one token, TILES runs in each thread, and their RMS norm.
//
// Constants: those of streams.cuh, TILES, NORMALIZES, NormWeight (element type).
#pragma once

#include "common/reduce.cuh"
#include "hyper/streams.cuh"
#include "norm/unit.cuh"

constexpr int WARPS = THREADS / WARP_SIZE;

__device__ inline int own_start(int tile) { return (tile * THREADS + threadIdx.x) * RUN; }

// A field of Params.
struct Norm {
  Rows<const NormWeight> weight;  // [row, hidden]
  float weight_offset;
  float eps;

  // `run_of(tile)` gives the thread's runs of that row. By the whole block.
  template <typename Function>
  __device__ void write(T* out, int row, int hidden, float* per_warp, Function run_of) const {
    Run<NormWeight> weights[TILES];
    float squares = 0.0f;
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      weights[tile] = load_run<PIECE>(weight.row(row), own_start(tile), hidden);
      squares += sum_of_squares(run_of(tile));
    }
    const float factor = rsqrtf(reduce_row<THREADS>(squares, Sum(), per_warp) / hidden + eps);
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      Run<float> values = to_floats(run_of(tile));
      const Run<float> gains = to_floats(weights[tile]);
#pragma unroll
      for (int i = 0; i < RUN; ++i) values[i] *= factor * (gains[i] + weight_offset);
      store_run<PIECE>(out, own_start(tile), hidden, from_floats<T>(values));
    }
  }
};
