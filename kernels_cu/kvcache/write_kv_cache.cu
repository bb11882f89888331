// cache[layer, slot / page_size, slot % page_size] = the token's heads, for keys and for values.
// A quantized cache gets the codes that `quantize` would give. Memory bounds the speed.
//
// Constants: those of heads.cuh.

#include "common/ptx/sync.cuh"
#include "common/reduce.cuh"
#include "kvcache/heads.cuh"

// The whole warp must call it.
__device__ float largest_magnitude(const Tile<T>& tile) {
  float largest = 0.0f;
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    const auto values = to_floats(tile.vectors[v]);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) largest = fmaxf(largest, fabsf(values[i]));
  }
  return reduce_lanes<ROW_THREADS>(largest, Max{});
}

template <typename Stored>
__device__ void store_codes(Stored* codes, CacheHead head, Columns columns, const Tile<T>& tile) {
  float scale = 1.0f;
  if constexpr (SCALING == Scaling::per_token) {
    scale = round_scale<float>(Divisor::of(LARGEST_CODE<Stored>).divide(largest_magnitude(tile)));
    if (head.exists && threadIdx.x % ROW_THREADS == 0) store_word(head.scales, scale);
  }
  if (!head.exists) return;
  if constexpr (SCALING == Scaling::fixed) scale = head.scale(0);
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    if (!columns.has(v)) break;
    auto values = to_floats(tile.vectors[v]);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      if constexpr (SCALING == Scaling::per_channel) scale = head.scale(columns[v] + i);
      values[i] = Divisor::of(clamp_scale(scale)).divide(values[i]);
    }
    store(reinterpret_cast<uint8_t*>(codes) + columns[v], encode<Stored>(values));
  }
}

template <typename Stored>
__device__ void store_head(Stored* elements, CacheHead head, Columns columns, const Tile<T>& tile) {
  if constexpr (!is_same<Stored, T>) {
    store_codes(elements, head, columns, tile);
  } else if (head.exists) {
    store_tile(elements, columns, tile);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    write_kv_cache(const __grid_constant__ Params p) {
  const TokenHead own = p.own_head();
  const T* source = p.side().tokens.row(own.token, own.head);
  release_next_kernel();
  wait_for_prior_kernel();

  // Loaded before the slot is known, to wait for both at once.
  const Tile<T> tile = load_tile(source, own.columns);
  const CacheHead head = p.in_cache(own);
  store_head(head.elements, head, own.columns, tile);
}
