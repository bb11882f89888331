// Where a token's head lies in a paged cache, and how some of its channels are stored there. A
// quantized cache gets the codes that `quantize` would give.
//
// Constants: any one of type Scaling.
#pragma once

#include "common/divisor.cuh"
#include "common/scaling.cuh"
#include "kv_cache/zero_points.cuh"

template <typename Stored, Scaling KIND>
constexpr bool MAY_HAVE_ZEROS = IS_INTEGER_CODE<Stored> && KIND != Scaling::per_token;

// Which of a head's scales and zero points are a channel's.
template <Scaling KIND>
__device__ int scale_index(int channel) {
  return KIND == Scaling::per_channel ? channel : 0;
}

struct CacheSlot {
  bool exists;
  int layer, page, position;
};

struct Slots {
  Integers of_token;
  Integers layer;
  uint32_t count;
  uint32_t num_layers;
  IndexDivisor page_size;

  // `slot` is a token's entry of `of_token`. Without branches, since a decode step waits for it.
  __device__ CacheSlot locate(int64_t slot) const {
    const int64_t index = layer[0];
    const bool exists = uint64_t(slot) < count && uint64_t(index) < num_layers;
    const int own = exists ? slot : 0;
    return {exists, exists ? int(index) : 0, page_size.quotient(own), page_size.remainder(own)};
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

  __device__ CacheHead<Element> head(CacheSlot slot, int head) const {
    return {slot.exists, elements.row(slot.layer, slot.page, slot.position, head),
            scales.row(slot.layer, slot.page, slot.position, head),
            zeros.of_head(slot.layer, head)};
  }
};

// For the channels from `first` on. `scale` is the head's, unless each channel has its own.
template <typename Stored, Scaling KIND, typename Head, int N>
__device__ void store_channel_codes(Head head, int first, Vector<float, N> values, float scale) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const int index = scale_index<KIND>(first + i);
    if constexpr (KIND == Scaling::per_channel) scale = head.scale(index);
    values[i] = Divisor::of(clamp_scale(scale)).divide(values[i]);
    if constexpr (MAY_HAVE_ZEROS<Stored, KIND>) values[i] = head.zeros.code_of(values[i], index);
  }
  store(head.template codes<Stored>(first), encode<Stored>(values));
}
