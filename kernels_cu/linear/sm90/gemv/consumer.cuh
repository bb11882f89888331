// The GEMV's consumers, on mma.sync.
//
// One token would use one of an mma's eight columns. Here column r holds run r of the warp's part
// of x, so that x is read once a step. Each run is multiplied by all columns, and keeps its own.
// That leaves member m of a quad with the sums of runs 2m and 2m + 1, to scale in float32.
#pragma once

#include "common/accumulator.cuh"
#include "common/reduce.cuh"
#include "linear/sm90/gemv/layout.cuh"

constexpr int RUNS = WARP_DEPTH / RUN;
constexpr int BITS = WeightFormat::BITS;
static_assert((RUNS == 4 || RUNS == 8) && SPAN >= 2 * RUN);

// A member's four pairs of each run, in each of its two rows.
using WeightPairs = uint32_t[2][4 * RUNS];

class Consumer {
 public:
  __device__ explicit Consumer(const Problem& problem) : problem(problem) {
#pragma unroll
    for (int i = 0; i < X_READS; ++i) {
      const uint32_t byte = (i * ROW_LANES + member) * X_READ_BYTES;
      x_bytes[i] = computed_once(HeldX::swizzled(warp_k / RUN + group % RUNS, byte));
    }
  }

  __device__ void multiply_strip(int strip) {
    float totals[2] = {};
#pragma unroll 1
    for (int step = 0; step < STEPS; ++step) {
      const int k = step * STEP_DEPTH;
      const Fragment x = read_x(k);
      shared().ring.wait_filled(slot);
      const Stage& stage = shared().stages[slot.stage];
      WeightPairs pairs;
      const PerRow scales = read_scales(stage);
      if constexpr (WeightFormat::IS_LOSSLESS) {
        read_lossless(pairs, stage, k);
      } else {
        read_weights(pairs, stage);
      }
      __syncwarp();
      if (lane_index() == 0) shared().ring.release(slot);
      slot.advance();

      const Accumulator<8> sums = own_sums(pairs, x);
      const float* units = shared().units + (NARROWS_X ? (k + own_k) / RUN : 0);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const float unit = NARROWS_X ? units[e % 2] : 1.0f;
        const bool exists = k + e % 2 * RUN < own_depth;
        if (exists) totals[e / 2] = fmaf(sums[e] * unit, scales[e / 2], totals[e / 2]);
      }
    }
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const float total =
          reduce_lanes<RUNS / 2>(totals[lower], Sum{}) * QUICK_SHORTFALL<WeightFormat>;
      if (member == 0) shared().sums[warp][strip * STRIP_ROWS + 8 * lower + group] = total;
    }
  }

 private:
  // A word of the weight has a member's codes of so many adjacent columns.
  static constexpr int X_READ_BYTES = BITS > 8 || WEIGHT_IS_PREPARED ? 4 : 64 / BITS;
  static constexpr int X_READS = sizeof(Fragment) / X_READ_BYTES;

  // The member's four pairs of its column's run, in the order that the weight's are decoded in.
  __device__ Fragment read_x(int k) const {
    Fragment adjacent, apart;
#pragma unroll
    for (int i = 0; i < X_READS; ++i) {
      const auto piece = load<X_READ_BYTES>(shared().x.data + k * sizeof(T) + x_bytes[i]);
#pragma unroll
      for (int p = 0; p < 4 / X_READS; ++p) adjacent[i * 4 / X_READS + p] = piece.pairs[p];
    }
#pragma unroll
    for (int p = 0; p < 4; ++p) {
      apart[p] = __byte_perm(adjacent[p / 2], adjacent[p / 2 + 2], p % 2 ? 0x7632 : 0x5410);
    }
    return X_READS == 1 ? apart : adjacent;
  }

  __device__ void read_weights(WeightPairs& pairs, const Stage& stage) const {
    constexpr int WORD_PAIRS = 16 / BITS;
#pragma unroll
    for (int word = 0; word < 4 * RUNS / WORD_PAIRS; word += 2) {
      Fragment words;
      ldmatrix(words.elements, stage.codes + code_byte + word * CHUNK_BYTES);
#pragma unroll
      for (int i = 0; i < 4 * WORD_PAIRS; ++i) {
        const int lower = i % 2, p = word * WORD_PAIRS + i / 2;
        const int entry = p / 4 * RUN / SPAN * TABLE_PITCH + 8 * lower;
        const uint32_t term = WEIGHT_HAS_ZEROS ? (stage.terms + first_term)[entry] : 0;
        pairs[lower][p] = decode(words[i / 2 / WORD_PAIRS * 2 + lower], p % WORD_PAIRS, term);
      }
    }
  }

  __device__ static uint32_t decode(uint32_t word, int i, uint32_t term) {
    if constexpr (BITS == 4) {
      return decode_nibbles_quickly<WeightFormat>(word, i, term);
    } else if constexpr (NARROWS_X) {
      return decode_pair<Held, WeightCode>(word, i);
    } else {
      return decode_adjacent<WeightFormat>(word, i, term);
    }
  }

  __device__ void read_lossless(WeightPairs& pairs, const Stage& stage, int k) {
#pragma unroll
    for (int lower = 0; lower < 2 && k == 0; ++lower) {
      const float* header = stage.scales + 8 * lower + group;
      const auto word = [&](int i) { return __float_as_uint(header[i * TABLE_PITCH]); };
      decoders[lower] = {word(0), word(1), word(2), word(3)};
    }
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const uint8_t* own = stage.codes + code_byte + 8 * lower * CODE_PITCH;  // the member's
      decoders[lower].widen(pairs[lower], [&](uint32_t byte) { return own + byte; }, 0, 0);
    }
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      decoders[lower].restore(pairs[lower], problem.escapes, k + warp_k, member);
    }
  }

  __device__ PerRow read_scales(const Stage& stage) const {
    if (WEIGHT_GROUP == 0) return {1.0f, 1.0f};
    return {stage.scales[own_scale], stage.scales[own_scale + 8]};
  }

  __device__ Accumulator<8> own_sums(const WeightPairs& pairs, const Fragment& x) const {
    Accumulator<8> own;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      Accumulator<8> sums = {};
#pragma unroll
      for (int p = 4 * run; p < 4 * run + 4; p += 2) {
        const uint4 weights = {pairs[0][p], pairs[1][p], pairs[0][p + 1], pairs[1][p + 1]};
        mma<Held>(sums, {weights}, x[p % 4], x[p % 4 + 1]);
      }
#pragma unroll
      for (int e = run % 2; e < 4; e += 2) own[e] = run < 2 || member == run / 2 ? sums[e] : own[e];
    }
    return own;
  }

  __device__ uint32_t first_code_byte() const {
    const uint32_t lane = lane_index(), first = warp_k * BITS / 8;
    if (WeightFormat::IS_LOSSLESS)
      return group * CODE_PITCH + first + member * lossless::MEMBER_BYTES;
    return lane % STRIP_ROWS * CODE_PITCH + first + lane / STRIP_ROWS * CHUNK_BYTES;
  }

  const Problem& problem;
  const uint32_t warp = threadIdx.x / WARP_SIZE, warp_k = computed_once(warp * WARP_DEPTH);
  const uint32_t group = lane_index() / ROW_LANES, member = computed_once(lane_index() % ROW_LANES);
  const uint32_t own_k = warp_k + 2 * member % RUNS * RUN;  // where the member's two runs start
  const int own_depth = computed_once(problem.depth - own_k);
  const uint32_t own_scale = computed_once(own_k / SPAN * TABLE_PITCH + group);
  const uint32_t first_term = computed_once(warp_k / SPAN * TABLE_PITCH + group);
  const uint32_t code_byte = computed_once(first_code_byte());
  uint32_t x_bytes[X_READS];
  Slot<STAGES> slot = {};
  lossless::RowDecoder decoders[2];
};
