// A consumer warp's 16 rows of q, as wgmma's first operand.
//
// Codes widen to float16 in a quarter of the instructions that bfloat16 takes, so a bfloat16 q is
// converted instead. It takes in the keys' scales per channel on the way. Each row counts in a
// `query_unit` of its own.
#pragma once

#include "attention/sm90/layout.cuh"
#include "attention/softmax.cuh"

constexpr int KEY_STEPS = ceil_div(KEY_BYTES, WGMMA_K_BYTES);
constexpr bool CONVERTS_QUERIES = !is_same<Query, Key> || K_BY_CHANNEL;

using KeyChannels = WarpChannels<K_BY_CHANNEL ? HEAD_DIM : 0>;

class Queries {
 public:
  PerRow units = {1.0f, 1.0f};
  PerRow bases;  // the scores of a key whose codes are all 0, if K_HAS_ZEROS

  // Before a piece's first product. With Q_IN_REGISTERS the tile is then free.
  __device__ void read(QueryPanels& tile, int warp, const HeadChannels& head) {
    lane = computed_once(uint32_t(lane_index()));  // or its addresses are kept, and spill
    const KeyChannels channels(head);
    bases = {};
    if constexpr (CONVERTS_QUERIES) find_units(tile, warp, channels);
    if constexpr (CONVERTS_QUERIES || Q_IN_REGISTERS) {
#pragma unroll
      for (int step = 0; step < KEY_STEPS; ++step) {
        ldmatrix(fragments[step].elements, own_row(tile, warp, step));
        if constexpr (CONVERTS_QUERIES) convert(fragments[step], step, channels);
        if constexpr (K_HAS_ZEROS) lower_bases(step, channels);
        if constexpr (!Q_IN_REGISTERS)
          stmatrix(own_row(tile, warp, step), fragments[step].elements);
      }
      if constexpr (!Q_IN_REGISTERS) fence_async_shared();
    }
    if constexpr (K_HAS_ZEROS) {
      for (float& base : bases.values) base = reduce_lanes<ROW_LANES>(base, Sum{});
    }
  }

  Fragment fragments[KEY_STEPS];

 private:
  uint32_t lane;

  __device__ uint8_t* own_row(QueryPanels& tile, int warp, int step) const {
    const int row = warp * WARP_ROWS + lane % WARP_ROWS;
    return tile.at(row, step * WGMMA_K_BYTES + lane / WARP_ROWS * CHUNK_BYTES);
  }

  __device__ static float2 scaled(uint32_t pair, float2 scales) {
    const float2 q = unpack_pair<T>(pair);
    return K_BY_CHANNEL ? float2{q.x * scales.x, q.y * scales.y} : q;
  }

  __device__ void find_units(QueryPanels& tile, int warp, const KeyChannels& channels) {
    float largest[4] = {};
#pragma unroll
    for (int step = 0; step < KEY_STEPS; ++step) {
      uint32_t pairs[4];
      ldmatrix(pairs, own_row(tile, warp, step));
      const float2 scales[2] = {channels.scales(2 * step), channels.scales(2 * step + 1)};
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        const float2 pair = scaled(pairs[m], scales[m / 2]);
        largest[m] = fmaxf(largest[m], fmaxf(fabsf(pair.x), fabsf(pair.y)));
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float of_row = reduce_lanes<ROW_LANES>(fmaxf(largest[row], largest[row + 2]), Max{});
      units[row] = query_unit(of_row);
    }
  }

  __device__ void convert(Fragment& pairs, int step, const KeyChannels& channels) const {
    const float2 scales[2] = {channels.scales(2 * step), channels.scales(2 * step + 1)};
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const float2 pair = scaled(pairs[m], scales[m / 2]);
      const float factor = rcp_approx(units[m % 2]);
      pairs[m] = pack_pair<float16>(pair.x * factor, pair.y * factor);
    }
  }

  // From q as it was rounded, since that is what meets the codes.
  __device__ void lower_bases(int step, const KeyChannels& channels) {
    const float2 zeros[2] = {channels.zeros(2 * step), channels.zeros(2 * step + 1)};
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const float2 q = unpack_pair<float16>(fragments[step][m]);
      bases[m % 2] -= q.x * zeros[m / 2].x + q.y * zeros[m / 2].y;
    }
  }
};
