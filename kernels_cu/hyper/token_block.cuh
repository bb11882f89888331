// A block that holds whole rows of one token, TILES runs in each thread, and their RMS norm.
//
// Constants: those of streams.cuh, TILES, NORMALIZES, NormWeight (element type).
#pragma once

#include "common/reduce.cuh"
#include "hyper/streams.cuh"
#include "norm/unit.cuh"

constexpr int WARPS = THREADS / WARP_SIZE;

__device__ inline int own_start(int tile) { return (tile * THREADS + threadIdx.x) * RUN; }

// What an RMS norm multiplies `count` elements by, given the sum of their squares. Where float32
// could not hold that, they are measured again: `own_squares(unit)` is a thread's share. By the
// whole block.
template <typename Function>
__device__ float norm_factor(float squares, int count, float eps, float* per_warp,
                             Function own_squares) {
  const float mean = squares / count + eps;
  if (is_same<T, float16> || !needs_unit(mean)) return rsqrtf(mean);
  const float unit = unit_for(mean);
  __syncthreads();
  squares = reduce_row<THREADS>(own_squares(unit), Sum(), per_warp);
  return unit * rsqrtf(squares / count + eps * unit * unit);
}

// A field of Params.
struct Norm {
  Rows<const NormWeight> weight;  // [row, hidden]
  float weight_offset;
  float eps;

  // `run_of(tile)` gives the thread's runs of that row. By the whole block.
  template <typename Function>
  __device__ void write(T* out, int row, int hidden, float* per_warp, Function run_of) const {
    Run<NormWeight> weights[TILES];
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      weights[tile] = load_run<PIECE>(weight.row(row), own_start(tile), hidden);
    }
    const auto own_squares = [&](float unit) {
      float sum = 0.0f;
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) sum += sum_of_squares(run_of(tile), unit);
      return sum;
    };
    const float squares = reduce_row<THREADS>(own_squares(1.0f), Sum(), per_warp);
    const float factor = norm_factor(squares, hidden, eps, per_warp, own_squares);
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
