// What writing to a paged cache and reading it back share: where a token's head lies in the cache.
//
// ROW_THREADS lanes hold one head of one token. The grid's second axis is the side: keys or values.
//
// Constants: T (the tokens' type), Code (the cache's; T unless it is quantized), SCALING, and those
// of row_tile.cuh.
#pragma once

#include "common/row_tile.cuh"
#include "common/scaling.cuh"

struct Side {
  Rows<T> tokens;      // [tokens, kv_heads, head_dim]
  Rows<Code> cache;    // [layers, pages, page_size, kv_heads, head_dim]
  Rows<float> scales;  // the same axes, with a stride of 0 where a scale is shared
  int head_dim;
};

struct TokenHead {
  uint32_t token;
  uint32_t head;
  Columns columns;  // none in the lanes past the last token
};

struct CacheHead {
  bool exists;
  Code* elements;
  float* scales;

  __device__ float scale(int channel) const {
    return load_word<float>(scales + (SCALING == Scaling::per_channel ? channel : 0));
  }
};

struct Params {
  Side sides[2];
  Integers slots;
  Integers layer;
  int64_t num_slots;
  int num_tokens;
  int num_layers;
  int page_size;
  int kv_heads;

  __device__ const Side& side() const { return sides[blockIdx.y]; }

  __device__ TokenHead own_head() const {
    const uint32_t row = blockIdx.x * BLOCK_ROWS + threadIdx.x / ROW_THREADS;
    const uint32_t token = row / kv_heads;
    return {token, row % kv_heads, {0, token < num_tokens ? side().head_dim : 0}};
  }

  __device__ CacheHead in_cache(TokenHead own) const {
    const int64_t slot = own.token < num_tokens ? slots[own.token] : -1, index = layer[0];
    if (slot < 0 || slot >= num_slots || index < 0 || index >= num_layers) return {};
    const int64_t page = slot / page_size, position = slot - page * page_size;
    return {true, side().cache.row(index, page, position, own.head),
            side().scales.row(index, page, position, own.head)};
  }
};
