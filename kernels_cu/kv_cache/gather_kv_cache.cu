// The token's heads = cache[layer, slot / page_size, slot % page_size], for keys and for values,
// dequantized if it holds codes. No such slot gives zeros. Memory bounds the speed.
//
// Constants: those of heads.cuh.

#include "common/ptx/sync.cuh"
#include "kv_cache/heads.cuh"

template <typename Stored>
__device__ Tile<T> load_head(CacheHead<Stored> head, HeadGroups groups, Columns columns) {
  if constexpr (is_same<Stored, T>) {
    return load_tile(head.elements, columns);
  } else {
    constexpr int BYTES = VECTOR / CODES_PER_BYTE<Stored>;
    Vector<uint8_t, BYTES> codes[THREAD_VECTORS] = {};
#pragma unroll
    for (int v = 0; v < THREAD_VECTORS; ++v) {
      if (columns.has(v)) codes[v] = load<BYTES>(head.template codes<Stored>(columns[v]));
    }
    Tile<T> tile = {};
#pragma unroll
    for (int v = 0; v < THREAD_VECTORS; ++v) {
      if (!columns.has(v)) break;
      auto values = decode<Stored>(codes[v]);
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        const int index = scale_index<SCALING>(columns[v] + i);
        if constexpr (MAY_HAVE_ZEROS<Stored, SCALING>) values[i] -= head.zeros[index];
        if constexpr (SCALING == Scaling::per_group) {
          values[i] *= to_float(load<1>(groups.scales + columns[v] / GROUP_CHANNELS)[0]);
          values[i] *= groups.global_scale;
        } else {
          values[i] *= head.scale(index);
        }
      }
      tile.vectors[v] = from_floats<T>(values);
    }
    return tile;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gather_kv_cache(const __grid_constant__ Params p) {
  const TokenHead own = p.own_head();
  release_next_kernel();
  wait_for_prior_kernel();

  const CacheHead<Code> head = p.in_cache(own);
  const HeadGroups groups = SCALING == Scaling::per_group ? p.groups_of(own) : HeadGroups{};
  const Tile<T> tile = head.exists ? load_head(head, groups, own.columns) : Tile<T>{};
  store_tile<IS_ALIGNED>(p.side().tokens.row(own.token, own.head), own.columns, tile);
}
