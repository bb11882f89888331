// What writing to a paged cache and reading it back share: which head of which token a lane takes.
// The grid's second axis is the side: keys or values.
//
// Constants: Code (the cache's type; T unless it is quantized), SCALING, IS_ALIGNED (the tokens'
// heads are, to a vector), and those of cache_head.cuh.
#pragma once

#include "kv_cache/cache_head.cuh"
#include "kv_cache/groups.cuh"

struct Side {
  Rows<T> tokens;  // [tokens, kv_heads, head_dim]
  Cache<Code> cache;
  int head_dim;
};

struct TokenHead {
  uint32_t token;
  uint32_t head;
  Columns columns;  // none in the lanes past the last token
};

struct HeadGroups {
  float8_e4m3fn* scales;
  float global_scale;
};

struct Params {
  Side sides[2];
  Slots slots;
  int num_tokens;
  int kv_heads;
  Groups groups[2];

  __device__ const Side& side() const { return sides[blockIdx.y]; }

  __device__ TokenHead own_head() const {
    const uint32_t row = blockIdx.x * BLOCK_ROWS + threadIdx.x / ROW_THREADS;
    const uint32_t token = row / kv_heads;
    return {token, row % kv_heads, {0, token < num_tokens ? side().head_dim : 0}};
  }

  __device__ CacheSlot slot_of(TokenHead own) const {
    return slots.locate(own.token < num_tokens ? slots.of_token[own.token] : -1);
  }

  __device__ CacheHead<Code> in_cache(TokenHead own) const {
    return side().cache.head(slot_of(own), own.head);
  }

  __device__ HeadGroups groups_of(TokenHead own) const {
    const auto& [scales, global_scale] = groups[blockIdx.y];
    const CacheSlot slot = slot_of(own);
    return {scales.row(slot.layer, slot.page, slot.position, own.head), global_scale[0]};
  }
};
