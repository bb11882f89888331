// The Hopper GEMM's main loop for quantized weights and a 16-bit x. The weights are wgmma's A,
// which it takes from registers, so each warp decodes just its own 16 rows, and once for all
// tokens.
#pragma once

#include "linear/sm90/group_word.cuh"
#include "linear/sm90/products.cuh"

// One step of this thread's codes, and what its two rows' groups need for decoding. Register i of
// a product is for row i % 2, and for the pair of codes at 8 * (i / 2) + 2 * (lane % 4).
struct StepCodes {
  static constexpr int BITS = WeightFormat::BITS;
  uint32_t words[WEIGHT_IS_PREPARED ? STEP_PRODUCTS : 4 * STEP_PRODUCTS];
  uint32_t group_words[STEP_GROUPS][2];

  __device__ void read(const Stage& stage, const GroupWords* groups, Strip strip) {
    if constexpr (WEIGHT_IS_PREPARED) {
      const uint32_t row = strip.first_feature + lane_index() % 16;
#pragma unroll
      for (int line = 0; line < STEP_LINES; ++line) {
        const uint32_t byte = (2 * line + lane_index() / 16) * CHUNK_BYTES;
        ldmatrix(reinterpret_cast<uint32_t (&)[4]>(words[4 * line]),
                 stage.weights.data + stage.weights.swizzled(row, byte));
      }
    } else {
      using Pair = WidestWord<BITS == 8 ? 2 : 1>::Type;
#pragma unroll
      for (int i = 0; i < 4 * STEP_PRODUCTS; ++i) {
        const uint32_t bit = (8 * (i / 2) + 2 * (lane_index() % 4)) * BITS;
        const uint32_t offset = stage.weights.swizzled(strip.feature(i % 2, 0), bit / 8);
        words[i] = load_word<Pair>(stage.weights.data + offset) >> bit % 8;
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * STEP_GROUPS; ++i) {
      group_words[i / 2][i % 2] = HAS_CHUNKS ? groups[i / 2].rows[strip.feature(i % 2, 0)] : 0;
    }
  }

  __device__ GroupWord group_word(int product, int row) const {
    return {group_words[product * STEP_GROUPS / STEP_PRODUCTS][row]};
  }

  template <typename Format = WeightFormat>
  __device__ uint32_t decode(int product, int i) const {
    const GroupWord word = group_word(product, i % 2);
    const uint32_t term = word.term();
    uint32_t pair;
    if constexpr (WEIGHT_IS_PREPARED && Format::BITS == 4) {
      const uint32_t nibbles = words[product / 2 * 2 + i % 2];
      const int nibble = product % 2 * 2 + i / 2;
      if constexpr (IS_INTEGER_CODE<typename Format::Code> || DECODES_SCALE<Format>) {
        pair = decode_nibbles<Format>(nibbles, nibble, term);
      } else {
        pair = codes::rebias<T, float4_e2m1>(place_e2m1(nibbles, 4 * nibble));
      }
    } else {
      pair = decode_adjacent<Format>(words[4 * product + i], 0, term);
    }
    if (Format::GROUP == 0 || DECODES_SCALE<Format>) return pair;
    return fma_pair<T>(pair, word.factor(), codes::SIGNS);
  }
};

// What the sums of each of this thread's two rows are counted in, if the product KEEPS_UNITS.
struct Units {
  float of_row[2] = {1.0f, 1.0f};

  // No product may be under way.
  template <typename Sums>
  __device__ void change(Sums& sums, float first, float second) {
    if (!__any_sync(FULL_WARP, first != of_row[0] || second != of_row[1])) return;
    sums.scale_rows({__fdividef(of_row[0], first), __fdividef(of_row[1], second)});
    of_row[0] = first;
    of_row[1] = second;
  }
};

// Half a line is decoded while the half before is multiplied.
template <typename Sums>
__device__ void add_decoded_step(Sums& sums, Units& units, Consumer& consumer,
                                 const GroupWords* groups, int index) {
  constexpr int HALF = LINE_PRODUCTS / 2;
  const auto b = operand<!WEIGHTS_ARE_A>(consumer.stage());
  consumer.wait_for_stage();
  StepCodes codes;
  codes.read(consumer.stage(), groups, Strip(consumer.warp));
#pragma unroll
  for (int first = 0; first < STEP_PRODUCTS; first += HALF) {
    Fragment a[HALF];
#pragma unroll
    for (int i = 0; i < 4 * HALF; ++i) a[i / 4][i % 4] = codes.decode(first + i / 4, i % 4);
    pin_registers(a);
    if (KEEPS_UNITS && (first == 0 || STEP_GROUPS > 1)) {
      wgmma_wait<0>();  // meanwhile the other consumer has the tensor cores
      pin_registers(sums);
      units.change(sums, codes.group_word(first, 0).parts().unit,
                   codes.group_word(first, 1).parts().unit);
      pin_registers(sums);
    }
    wgmma_fence();
    warpgroup_mma<HALF, OperandA, OperandB>(sums, a, b, index > 0 || first > 0, first);
    wgmma_commit();
    wgmma_wait<1>();
    if (first == 0) consumer.move_on();
  }
}

// Chunk by chunk. At 33 tokens on an H100, a flat loop over the steps was 4 to 16% slower.
template <typename Sums>
__device__ void sum_decoding(Sums& sums, Consumer& consumer, int steps) {
  Units units;
  if (KEEPS_UNITS) sums = {};
#pragma unroll 1
  for (int index = 0; index < steps;) {
    const GroupWords* groups = consumer.wait_for_words(0);
    const int end = HAS_CHUNKS ? min(index + CHUNK_STEPS, steps) : steps;
#pragma unroll 1
    do {
      add_decoded_step(sums, units, consumer, groups, index);
      groups += STEP_GROUPS;
    } while (++index < end);
    consumer.release_words(end - 1, end);
  }
  wgmma_wait<0>();
  pin_registers(sums);
  if (KEEPS_UNITS) units.change(sums, 1.0f, 1.0f);
}
