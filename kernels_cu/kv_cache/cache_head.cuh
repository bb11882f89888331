// Where a token's head lies in a paged cache, and how it is stored there. ROW_THREADS lanes hold
// the head. A quantized cache gets the codes that `quantize` would give.
//
// Constants: T (the tokens' type), any one of type Scaling, and those of row_tile.cuh.
#pragma once

#include "common/reduce.cuh"
#include "common/row_tile.cuh"
#include "common/scaling.cuh"
#include "kv_cache/zero_points.cuh"

template <typename Stored, Scaling KIND>
constexpr bool MAY_HAVE_ZEROS = IS_INTEGER_CODE<Stored> && KIND != Scaling::per_token;

// Which of a head's scales and zero points are a channel's.
template <Scaling KIND>
__device__ int scale_index(int channel) {
  return KIND == Scaling::per_channel ? channel : 0;
}

struct Slot {
  bool exists;
  int64_t layer, page, position;
};

struct Slots {
  Integers of_token;
  Integers layer;
  int64_t count;
  int num_layers;
  int page_size;

  // `slot` is a token's entry of `of_token`.
  __device__ Slot locate(int64_t slot) const {
    const int64_t index = layer[0];
    if (slot < 0 || slot >= count || index < 0 || index >= num_layers) return {};
    const int64_t page = slot / page_size;
    return {true, index, page, slot - page * page_size};
  }
};

template <typename Element>
struct CacheHead {
  bool exists;
  Element* elements;
  float* scales;
  HeadZeros zeros;

  __device__ float scale(int index) const { return load_word<float>(scales + index); }

  // Where a channel's code lies.
  template <typename Stored>
  __device__ uint8_t* codes(uint32_t channel) const {
    return reinterpret_cast<uint8_t*>(elements) + channel / CODES_PER_BYTE<Stored>;
  }
};

template <typename Element>
struct Cache {
  Rows<Element> elements;  // [layers, pages, page_size, kv_heads, head_dim]
  Rows<float> scales;      // the same axes, with a stride of 0 where a scale is shared
  ZeroPoints zeros;

  __device__ CacheHead<Element> head(Slot slot, int head) const {
    return {slot.exists, elements.row(slot.layer, slot.page, slot.position, head),
            scales.row(slot.layer, slot.page, slot.position, head),
            zeros.of_head(slot.layer, head)};
  }
};

// The whole warp must call these three.
__device__ inline float largest_magnitude(const Tile<T>& tile) {
  float largest = 0.0f;
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    const auto values = to_floats(tile.vectors[v]);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) largest = fmaxf(largest, fabsf(values[i]));
  }
  return reduce_lanes<ROW_THREADS>(largest, Max{});
}

template <typename Stored, Scaling KIND, typename Head, typename Where>
__device__ void store_codes(Head head, Where columns, const Tile<T>& tile) {
  float scale = 1.0f;
  if constexpr (KIND == Scaling::per_token) {
    scale = round_scale<float>(Divisor::of(LARGEST_CODE<Stored>).divide(largest_magnitude(tile)));
    if (head.exists && threadIdx.x % ROW_THREADS == 0) store_word(head.scales, scale);
  }
  if (!head.exists) return;
  if constexpr (KIND == Scaling::fixed) scale = head.scale(0);
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    if (!columns.has(v)) break;
    auto values = to_floats(tile.vectors[v]);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const int index = scale_index<KIND>(columns[v] + i);
      if constexpr (KIND == Scaling::per_channel) scale = head.scale(index);
      values[i] = Divisor::of(clamp_scale(scale)).divide(values[i]);
      if constexpr (MAY_HAVE_ZEROS<Stored, KIND>) values[i] = head.zeros.code_of(values[i], index);
    }
    store(head.template codes<Stored>(columns[v]), encode<Stored>(values));
  }
}

template <typename Stored, Scaling KIND, typename Head, typename Where>
__device__ void store_head(Head head, Where columns, const Tile<T>& tile) {
  if constexpr (KIND != Scaling::none) {
    store_codes<Stored, KIND>(head, columns, tile);
  } else if (head.exists) {
    store_tile(head.elements, columns, tile);
  }
}
