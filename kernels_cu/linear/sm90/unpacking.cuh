// The Hopper GEMM's main loop for lossless weights. As in decoding.cuh they are wgmma's A, and half
// a step is unpacked while the half before is multiplied. A tile's one chunk has its rows' headers.
#pragma once

#include "linear/lossless.cuh"
#include "linear/sm90/products.cuh"

__device__ inline StripDecoder take_headers(Consumer& consumer, Strip strip, int steps) {
  const GroupWords* words = consumer.wait_for_words(0);
  StripDecoder decoder;
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const auto word = [&](int i) { return words[i].rows[strip.feature(lower, 0)]; };
    decoder.rows[lower] = {word(0), word(1), word(2), word(3)};
  }
  consumer.release_words(steps - 1, steps);
  return decoder;
}

template <typename Sums>
__device__ void sum_unpacking(Sums& sums, Consumer& consumer, const Tile& tile,
                              const EscapeList& escapes) {
  constexpr int HALF = STEP_PRODUCTS / 2;
  const Strip strip(consumer.warp);
  StripDecoder decoder = take_headers(consumer, strip, tile.steps);
#pragma unroll 1
  for (int index = 0; index < tile.steps; ++index) {
    const auto b = operand<!WEIGHTS_ARE_A>(consumer.stage());
    const uint8_t* codes = consumer.stage().weights.data;  // rows of 96 bytes need no swizzle
    const auto locate = [&](int lower, uint32_t byte) {
      return codes + strip.feature(lower, 0) * WEIGHT_STEP_BYTES + byte;
    };
    consumer.wait_for_stage();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Fragment a[HALF];
      decoder.read(a, escapes, locate, (tile.first_step + index) * STEP_DEPTH,
                   half * lossless::RUN);
      pin_registers(a);
      wgmma_fence();
      warpgroup_mma<HALF, OperandA, OperandB>(sums, a, b, index > 0 || half > 0, half * HALF);
      wgmma_commit();
      wgmma_wait<1>();
      if (half == 0) consumer.move_on();
    }
  }
  wgmma_wait<0>();
  pin_registers(sums);
}
