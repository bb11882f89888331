// The Hopper core's main loop for FP8, whose tensor cores keep only about 14 bits of a sum, and for
// int8 in groups. They sum one step, and the threads scale that and add it up in float32.
//
// While one consumer adds, the other has the tensor cores. The additions and wgmma's latency take
// all of that time, so everything else is done between a block's products and the wait for them.
#pragma once

#include "linear/hopper_products.cuh"

// What one step's sums are multiplied by, for each of this thread's tokens, and gates and ups.
struct StepScales {
  float scales[A_BLOCKS][TOKEN_GROUPS][2][OUTPUT_FEATURES];

  __device__ void read(const GroupWords& words, int warp) {
#pragma unroll
    for (int i = 0; i < A_BLOCKS * TOKEN_GROUPS * 2; ++i) {
      const int block = i / (2 * TOKEN_GROUPS), t = i / 2 % TOKEN_GROUPS, j = i % 2;
      const float x_scale = XFormat::GROUP > 0
                                ? __uint_as_float(words.rows[Fragment(warp, block).token(t, j)])
                                : 1.0f;
#pragma unroll
      for (int part = 0; part < OUTPUT_FEATURES; ++part) {
        scales[block][t][j][part] =
            x_scale * (WeightFormat::GROUP > 0 ? words.weight_scales[part] : 1.0f);
      }
    }
  }

  __device__ void add(Sums& sums, int block, const Partial (&partial)[THREAD_SUMS]) const {
#pragma unroll
    for (int i = 0; i < THREAD_SUMS; ++i) {
      const int t = i / 2 % TOKEN_GROUPS, f = i / (2 * TOKEN_GROUPS), j = i % 2,
                at = sum_index(t, f, j);
      sums[block][at] += scales[block][t][j][f % OUTPUT_FEATURES] * partial[at];
    }
  }
};

template <typename Sums>
__device__ void sum_promoting(Sums& sums, Consumer& consumer, int steps) {
#pragma unroll
  for (int i = 0; i < A_BLOCKS * THREAD_SUMS; ++i) sums[i / THREAD_SUMS][i % THREAD_SUMS] = 0;
  Products products(consumer.stage(), consumer.warp);
  consumer.wait_for_stage();
  consumer.for_each_step(steps, [&](int index, const GroupWords* groups) {
    const Slot<STAGES> own = consumer.slot;
    StepScales scales;
#pragma unroll
    for (int block = 0; block < A_BLOCKS; ++block) {
      Partial partial[THREAD_SUMS];
      products.start(partial, block, false);
      if (block == 0) {
        // Passes at once, but its branch keeps ptxas from putting these reads between the products.
        if (HAS_CHUNKS) consumer.wait_for_stage();
        scales.read(*groups, consumer.warp);
        consumer.move_on();
      }
      if (block == A_BLOCKS - 1) {
        products = Products(consumer.stage(), consumer.warp);
        // The last step waits for its own stage again, which is cheaper than a branch.
        shared().stage_ring.wait_filled(index + 1 < steps ? consumer.slot : own);
      }
      wgmma_wait<0>();
      pin_registers(partial);
      scales.add(sums, block, partial);
    }
  });
}
