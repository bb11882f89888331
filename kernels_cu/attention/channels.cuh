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

// Of one head, where they lie in global memory.
struct HeadChannels {
  const float* scales;
  HeadZeros zeros;
  int step;

  __device__ static HeadChannels of(const Rows<const float>& scales, const Channels& channels,
                                    int layer, int kv_head) {
    return {scales.row(layer, 0, 0, kv_head), channels.zeros.of_head(layer, kv_head),
            channels.step};
  }

  __device__ float scale(int channel) const { return load_word<float>(scales + channel * step); }
  __device__ float zero(int channel) const { return zeros[channel * step]; }
};

// A warp's copy of those, spread over its lanes' registers. Channels past WIDTH hold 0, and
// with a WIDTH of 0 it costs nothing.
template <int WIDTH>
class WarpChannels {
 public:
  __device__ explicit WarpChannels(const HeadChannels& head) {
#pragma unroll
    for (int i = 0; i * WARP_SIZE < WIDTH; ++i) {
      const int channel = i * WARP_SIZE + lane;
      own_scales[i] = channel < WIDTH ? head.scale(channel) : 0.0f;
      own_zeros[i] = channel < WIDTH ? head.zero(channel) : 0.0f;
    }
  }

  // By the whole warp: those of the thread's two columns in one of an Accumulator's blocks of 8.
  __device__ float2 scales(int block) const { return pair(own_scales, block); }
  __device__ float2 zeros(int block) const { return pair(own_zeros, block); }

 private:
  static constexpr int COUNT = WIDTH / WARP_SIZE + 1;

  __device__ float2 pair(const float (&own)[COUNT], int block) const {
    if (WIDTH == 0) return {};
    const float value = own[8 * block / WARP_SIZE];
    const int holder = 8 * block % WARP_SIZE + lane % ROW_LANES * 2;
    return {__shfl_sync(FULL_WARP, value, holder), __shfl_sync(FULL_WARP, value, holder + 1)};
  }

  const uint32_t lane = WIDTH ? computed_once(uint32_t(lane_index())) : 0;  // or it spills
  float own_scales[COUNT];
  float own_zeros[COUNT];
};

// A block's copy, in the order that codes widen to. Columns past the head's end hold 0.
template <int COLUMNS>
struct ChannelTable {
  alignas(16) float scales[COLUMNS];
  float zeros[COLUMNS];

  // By the whole block, which must synchronise before it uses the table.
  __device__ void read(const Rows<const float>& all_scales, const Channels& channels, int layer,
                       int kv_head, int width) {
    const auto head = HeadChannels::of(all_scales, channels, layer, kv_head);
    for (int channel = threadIdx.x; channel < COLUMNS; channel += THREADS) {
      const int column = widened_column(channel);
      const bool exists = channel < width;
      scales[column] = exists ? head.scale(channel) : 0.0f;
      zeros[column] = exists ? head.zero(channel) : 0.0f;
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
