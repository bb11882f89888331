// Scales and zero points that all of a head's keys, or all of its values, share, but that may
// differ between channels: element = (code - zero) * scale. The loop over the keys sees only codes.
//
//   keys:    q is multiplied by the scales (queries.cuh), and its product with the zero
//            points is taken off each score.
//   values:  each result is (weighted codes - zero * sum of the weights) * scale.
//
// Constants: K_BY_CHANNEL and V_BY_CHANNEL (that side is treated so).
#pragma once

#include "attention/softmax.cuh"
#include "attention/tiles.cuh"

// Of one head, in the order that codes widen to. Columns past the head's end hold 0.
template <int COLUMNS>
struct ChannelTable {
  alignas(16) float scales[COLUMNS];
  float zeros[COLUMNS];

  // By the whole block, which must synchronise before it uses the table.
  __device__ void read(const Rows<const float>& all_scales, const Channels& channels, int layer,
                       int kv_head, int width) {
    const float* own_scales = all_scales.row(layer, 0, 0, kv_head);
    const HeadZeros own_zeros = channels.zeros.of_head(layer, kv_head);
    for (int channel = threadIdx.x; channel < COLUMNS; channel += THREADS) {
      const int column = widened_column(channel), index = channel * channels.step;
      const bool exists = channel < width;
      scales[column] = exists ? load_word<float>(own_scales + index) : 0.0f;
      zeros[column] = exists ? own_zeros[index] : 0.0f;
    }
  }

  // A scaled query's score for a key whose codes are all 0. By the lanes that share its row.
  template <typename Tile>
  __device__ float base_score(Tile& queries, int row) const {
    float sum = 0.0f;
#pragma unroll 8
    for (int column = threadIdx.x % ROW_LANES; column < COLUMNS; column += ROW_LANES) {
      sum -= to_float(float16{queries.at(row, column)->bits}) * zeros[column];
    }
    return reduce_lanes<ROW_LANES>(sum, Sum{});
  }

  // The last eight columns hold the sums of the weights.
  template <int WIDTH>
  __device__ void dequantize(Accumulator<WIDTH>& values, int first_column) const {
    constexpr int SUMS = Accumulator<WIDTH>::ENTRIES - 4;
#pragma unroll
    for (int e = 0; e < SUMS; ++e) {
      const int column = first_column + values.column(e);
      values[e] = fmaf(-zeros[column], values[SUMS + e % 4], values[e]) * scales[column];
    }
  }
};
