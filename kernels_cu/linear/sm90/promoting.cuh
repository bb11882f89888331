// The Hopper GEMM's main loop for FP8, whose tensor cores keep only about 14 bits of a sum, and for
// int8 in groups. They sum one step, and the threads scale that and add it up in float32.
//
// While one consumer adds, the other has the tensor cores. The additions and wgmma's latency take
// all of that time, so everything else is done between a slice's products and the wait for them.
#pragma once

#include "linear/sm90/products.cuh"

using SliceSums = Accumulator<SLICE_ROWS, Partial>;
static_assert(METHOD != Method::promoted || SLICES == 1 || !WEIGHTS_ARE_A);

// What one step's sums are multiplied by, for each of this thread's tokens and the weight's scales.
struct StepScales {
  float scales[TOKEN_GROUPS][2][WEIGHT_SCALES];

  __device__ void read(const GroupWords& words, Strip strip) {
#pragma unroll
    for (int i = 0; i < TOKEN_GROUPS * 2; ++i) {
      const int t = i / 2, j = i % 2;
      const float x_scale =
          XFormat::GROUP > 0 ? __uint_as_float(words.rows[strip.token(t, j)]) : 1.0f;
#pragma unroll
      for (int part = 0; part < WEIGHT_SCALES; ++part) {
        scales[t][j][part] = x_scale * (WeightFormat::GROUP > 0 ? words.weight_scales[part] : 1.0f);
      }
    }
  }

  __device__ void add(Sums& sums, int slice, const SliceSums& partial) const {
#pragma unroll
    for (int i = 0; i < partial.ENTRIES; ++i) {
      const int t = i / 2 % TOKEN_GROUPS, f = i / (2 * TOKEN_GROUPS), j = i % 2;
      const int at = sum_index(t, f, j);
      const int part = GATED ? f : (slice * SLICE_ROWS + 8 * f) / SCALE_ROWS;
      sums[slice * partial.ENTRIES + at] += scales[t][j][part % WEIGHT_SCALES] * partial[at];
    }
  }
};

template <typename Sums>
__device__ void sum_promoting(Sums& sums, Consumer& consumer, int steps) {
  sums = {};
  Products products(consumer.stage(), consumer.warp);
  consumer.wait_for_stage();
#pragma unroll 1
  for (int index = 0; index < steps; ++index) {
    const Slot<STAGES> own = consumer.slot;
    StepScales scales;
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      SliceSums partial;
      products.start(partial, slice, false);
      if (slice == 0) {
        scales.read(*consumer.wait_for_words(index), Strip(consumer.warp));
        consumer.move_on();
        consumer.release_words(index, steps);
      }
      if (slice == SLICES - 1) {
        products.advance(consumer.slot);
        // The last step waits for its own stage again, which is cheaper than a branch.
        shared().stage_ring.wait_filled(index + 1 < steps ? consumer.slot : own);
      }
      wgmma_wait<0>();
      pin_registers(partial);
      scales.add(sums, slice, partial);
    }
  }
}
