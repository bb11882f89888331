// cache[layer, slot / page_size, slot % page_size] = the token's heads, for keys and for values.
// A quantized cache gets the codes that `quantize` would give. Memory bounds the speed.
//
// Constants: those of heads.cuh.

#include "common/ptx/sync.cuh"
#include "kv_cache/heads.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    write_kv_cache(const __grid_constant__ Params p) {
  const TokenHead own = p.own_head();
  const T* source = p.side().tokens.row(own.token, own.head);
  release_next_kernel();
  wait_for_prior_kernel();

  // Loaded before the slot is known, to wait for both at once.
  const Tile<T> tile = load_tile<IS_ALIGNED>(source, own.columns);
  store_head<Code, SCALING>(p.in_cache(own), own.columns, tile);
}
