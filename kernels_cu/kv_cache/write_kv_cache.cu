// cache[layer, slot / page_size, slot % page_size] = the token's heads, for keys and for values.
// A quantized cache gets the codes that `quantize` would give. Memory bounds the speed.
//
// Constants: those of heads.cuh.

#include "common/ptx/sync.cuh"
#include "kv_cache/heads.cuh"

// By the whole warp. Adjacent lanes share a group.
template <typename Stored>
__device__ void store_groups(CacheHead<Stored> head, HeadGroups groups, Columns columns,
                             const Tile<T>& tile) {
  const Divisor global = Divisor::of(clamp_scale(groups.global_scale));
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    auto values = to_floats(tile.vectors[v]);
    float largest = 0.0f;
#pragma unroll
    for (float x : values.elements) largest = fmaxf(largest, fabsf(x));
    largest = reduce_lanes<GROUP_CHANNELS / VECTOR>(largest, Max{});
    if (!head.exists || !columns.has(v)) continue;

    const float wanted = global.divide(Divisor::of(LARGEST_CODE<Stored>).divide(largest));
    const float8_e4m3fn scale = round_scale<float8_e4m3fn>(wanted);
    const Divisor step = Divisor::of(clamp_scale(to_float(scale) * global.value));
#pragma unroll
    for (float& x : values.elements) x = step.divide(x);
    store(head.template codes<Stored>(columns[v]), encode<Stored>(values));
    if (columns[v] % GROUP_CHANNELS == 0)
      store_word(groups.scales + columns[v] / GROUP_CHANNELS, scale);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    write_kv_cache(const __grid_constant__ Params p) {
  const TokenHead own = p.own_head();
  const T* source = p.side().tokens.row(own.token, own.head);
  release_next_kernel();
  wait_for_prior_kernel();

  // Loaded before the slot is known, to wait for both at once.
  const Tile<T> tile = load_tile<IS_ALIGNED>(source, own.columns);
  if constexpr (SCALING == Scaling::per_group) {
    store_groups(p.in_cache(own), p.groups_of(own), own.columns, tile);
  } else {
    store_head<Code, SCALING>(p.in_cache(own), own.columns, tile);
  }
}
