// A consumer's sum of weights v, in 16 bits and in FP8. For each tile of keys, the calls are:
//   weigh    turns its scores into weights, while the product of the tile before may still run
//   collect  follows the wait for that product
//   round    makes the weights wgmma's operand
//   shrink   brings the sums to the tile's peak, unless it is a piece's first
//   start    starts the tile's own product, a step later
//   prepare  does what else can be done while that runs
#pragma once

#include "attention/sm90/layout.cuh"
#include "attention/softmax.cuh"
#include "common/ptx/narrow.cuh"

using Scores = Accumulator<TILE_KEYS>;

constexpr int VALUE_STEPS = TILE_KEYS * sizeof(Query) / WGMMA_K_BYTES;

// Weights may reach 2^8 before a row's peak moves, so the sums seldom need scaling: 4% on an H200.
constexpr int PEAK_SLACK = 8;

template <typename Element, int BYTES = sizeof(Element)>
class WeightedValues {
 public:
  Accumulator<VALUE_COLUMNS> sums;
  Accumulator<8> weight_sums;  // in every column, if V_HAS_ZEROS

  __device__ WeightedValues() {
    define_sums(sums);
    if (V_HAS_ZEROS) define_sums(weight_sums);
  }

  __device__ void weigh(Scores& scores, Softmax& softmax, const QueryRow (&rows)[2],
                        const float* value_scales) {
    shrinkage = softmax.weigh<PEAK_SLACK>(scores, rows, value_scales);
  }

  __device__ void round(const Scores& scores) {
#pragma unroll
    for (int step = 0; step < VALUE_STEPS; ++step) weights[step] = scores.rounded<Element>(step);
  }

  __device__ void shrink() {
    shrink_sums(sums, shrinkage);
    if (V_HAS_ZEROS) weight_sums.scale_rows(shrinkage);
  }

  __device__ void start(const ValueOperand& tile) {
    warpgroup_mma<VALUE_STEPS, Element>(sums, weights, TileOperand<ValueOperand, true>(tile),
                                        has_sums);
    if constexpr (V_HAS_ZEROS) {
      const TileOperand ones(shared_memory<Shared>().ones);
      warpgroup_mma<VALUE_STEPS, Element>(weight_sums, weights, ones, has_sums);
    }
    has_sums = true;
  }

  __device__ void prepare(Softmax&) const {}

  __device__ void collect() {
    pin_registers(sums);
    if (V_HAS_ZEROS) pin_registers(weight_sums);
    pin_registers(weights);
  }

  // At a piece's end, if the sums are of codes with scales per channel.
  __device__ void dequantize(const HeadChannels& head) {
    const WarpChannels<VALUE_DIM> channels(head);
#pragma unroll
    for (int block = 0; block < VALUE_DIM / 8; ++block) {
      const float2 scales = channels.scales(block);
      const float2 zeros = V_HAS_ZEROS ? channels.zeros(block) : float2{};
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        float& sum = sums[4 * block + e];
        if (V_HAS_ZEROS) sum -= (e % 2 ? zeros.y : zeros.x) * weight_sums[e];
        sum *= e % 2 ? scales.y : scales.x;
      }
    }
    pin_registers(sums);
  }

  __device__ Softmax completed(const Softmax& softmax) const { return softmax; }
  __device__ void clear() { has_sums = false; }

 private:
  Fragment weights[VALUE_STEPS];
  PerRow shrinkage;
  bool has_sums = false;
};

// Softmax, not the products, bounds FP8, and tensor cores keep only 14 bits of an FP8 sum. So:
//   - The code of an e4m3 number is nearly its logarithm, in eighths. Rounding a scaled logit thus
//     gives a weight without an exponential, off by 3.2% (rms) where exact rounding is off by 2.7%.
//   - A column beside v's adds up the weights as they were rounded.
//   - Each tile has a product of its own, which joins the sums in float32. Otherwise 4096 keys
//     lose 8%. That also lets each tile's greatest weight be e4m3's greatest number.
template <typename Element>
class WeightedValues<Element, 1> {
 public:
  Accumulator<TRANSPOSED_ROWS> sums = {};

  __device__ void weigh(Scores& scores, Softmax&, const QueryRow (&rows)[2], const float*) {
    // A NaN would round to a weight of 0. It reaches the sums through the tile's scale instead.
    const PerRow greatest = greatest_scores<true>(scores);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float factor = rows[row].softmax_factor();
      greatest_logits[row] = __fmul_rn(greatest[row], factor);
      // Rounding down, by at most half a code, keeps the greatest from becoming NaN's.
      const float slope = bounded_factor<22>(CODES_PER_DOUBLING * factor, greatest[row]);
      const float offset = __fmaf_rd(-slope, greatest[row], GREATEST_CODE);
#pragma unroll
      for (int i = 0; i < scores.ROW_ENTRIES; ++i)
        scores.in_row(row, i) = fmaf(scores.in_row(row, i), slope, offset);
    }
  }

  __device__ void round(const Scores& scores) {
#pragma unroll
    for (int step = 0; step < VALUE_STEPS; ++step) {
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        const float *low = scores.entries + 16 * step + m / 2 * 8 + m % 2 * 2, *high = low + 4;
        weights[step][m] = cvt_uint8_quad(low[0], low[1], high[0], high[1]);
      }
    }
  }

  __device__ void shrink() const {}

  __device__ void start(const ValueOperand& tile) {
    warpgroup_mma<VALUE_STEPS, Element>(product, weights, TileOperand(tile));
  }

  // These weights do not depend on the row's peak, so it can be kept while tensor cores work.
  __device__ void prepare(Softmax& softmax) {
    PerRow shrinkage;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      shrinkage[row] = softmax.raise_peak<PEAK_SLACK>(row, greatest_logits[row]);
      scales[row] = softmax.weight(row, greatest_logits[row]) * (1 / GREATEST_WEIGHT);
    }
    shrink_sums(sums, shrinkage);
  }

  __device__ void collect() {
    pin_registers(product);
    pin_registers(weights);
#pragma unroll
    for (int i = 0; i < sums.ENTRIES; ++i) sums[i] += product[i] * scales[i / 2 % 2];
  }

  __device__ void dequantize(const HeadChannels&) const {}

  // Softmax itself has only counted the sinks.
  __device__ Softmax completed(Softmax softmax) const {
#pragma unroll
    for (int row = 0; row < 2; ++row)
      softmax.sum[row] += sums[VALUE_COLUMNS / 2 + 2 * row] / ROW_LANES;
    return softmax;
  }

  __device__ void clear() { sums = {}; }

 private:
  static constexpr float GREATEST_WEIGHT = 448, GREATEST_CODE = 126, CODES_PER_DOUBLING = 8;

  Fragment weights[VALUE_STEPS];
  Accumulator<TRANSPOSED_ROWS> product;
  PerRow greatest_logits;  // of the last tile weighed
  PerRow scales;           // of `product`
};
