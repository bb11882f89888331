// The Hopper GEMM's main loop for W4A8. int4 codes become int8 or e4m3 in registers, exactly, as
// wgmma's A. As in promoting.cuh, the threads scale each line's sums and add them up in float32.
//
// A thread takes a whole word of each run of 32 codes. copy_x.cu has put x in the order that suits.
#pragma once

#include "linear/sm90/promoting.cuh"

// The four codes in the low half of a word, as bytes. Each is looked up by its lower three bits in
// the tables of both signs, and its highest bit picks one.
__device__ inline uint32_t recode_four(uint32_t lower_bits, uint32_t picks) {
  constexpr bool IS_INT8 = is_same<OperandA, int8_t>;
  constexpr uint64_t ZERO_TO_SEVEN = IS_INT8 ? 0x0706050403020100 : 0x4E4C4A4844403800;
  constexpr uint64_t MINUS_EIGHT_TO_ONE = IS_INT8 ? 0xFFFEFDFCFBFAF9F8 : 0xB8C0C4C8CACCCED0;
  const auto look_up = [&](uint64_t table) {
    return __byte_perm(uint32_t(table), uint32_t(table >> 32), lower_bits);
  };
  return __byte_perm(look_up(ZERO_TO_SEVEN), look_up(MINUS_EIGHT_TO_ONE), picks);
}

__device__ inline void read_recoded(Fragment (&a)[LINE_PRODUCTS], const Stage& stage, int line,
                                    Strip strip) {
  const uint32_t row = strip.first_feature + lane_index() % 16;
#pragma unroll
  for (int first = 0; first < LINE_PRODUCTS; first += 2) {
    uint32_t words[4];  // of two products, each of this thread's two rows
    const uint32_t byte = (line * LINE_PRODUCTS + first + lane_index() / 16) * CHUNK_BYTES;
    ldmatrix(words, stage.weights.data + stage.weights.swizzled(row, byte));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t lower_bits = words[i] & 0x77777777;
      const uint32_t picks = mask_and_flip(words[i] >> 1, 0x44444444, 0x32103210);
      a[first + i / 2][i % 2] = recode_four(lower_bits, picks);
      a[first + i / 2][i % 2 + 2] = recode_four(lower_bits >> 16, picks >> 16);
    }
  }
}

template <typename Sums, typename Operand, typename Meanwhile>
__device__ void add_recoded_line(Sums& sums, const Stage& stage, Operand b, int line, Strip strip,
                                 PerRow scales, Meanwhile meanwhile) {
  Fragment a[LINE_PRODUCTS];
  read_recoded(a, stage, line, strip);
  pin_registers(a);
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    SliceSums partial;
    wgmma_fence();
    warpgroup_mma<LINE_PRODUCTS, OperandA, OperandB>(partial, a, b.from_row(slice * SLICE_ROWS),
                                                     false, line * LINE_PRODUCTS);
    wgmma_commit();
    if (line == 0 && slice == 0) meanwhile();
    wgmma_wait<0>();
    pin_registers(partial);
#pragma unroll
    for (int i = 0; i < partial.ENTRIES; ++i) {
      sums[slice * partial.ENTRIES + i] += scales[i / 2 % 2] * partial[i];
    }
  }
}

template <typename Sums>
__device__ void sum_recoding(Sums& sums, Consumer& consumer, int steps) {
  const Strip strip(consumer.warp);
  sums = {};
#pragma unroll 1
  for (int index = 0; index < steps; ++index) {
    const Stage& stage = consumer.stage();
    const GroupWords* words = consumer.wait_for_words(index);
    PerRow scales[STEP_GROUPS];
#pragma unroll
    for (int i = 0; i < 2 * STEP_GROUPS; ++i) {
      scales[i / 2][i % 2] =
          HAS_CHUNKS ? __uint_as_float(words[i / 2].rows[strip.feature(i % 2, 0)]) : 1.0f;
    }
    consumer.wait_for_stage();
#pragma unroll
    for (int line = 0; line < STEP_LINES; ++line) {
      add_recoded_line(sums, stage, operand<!WEIGHTS_ARE_A>(stage), line, strip,
                       scales[line % STEP_GROUPS], [&] {
                         consumer.move_on();
                         consumer.release_words(index, steps);
                       });
    }
  }
}
