// steps[layer] += 1, in host memory, once all that the stream was given before has been done.

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"
#include "common/ptx/system.cuh"

struct Params {
  uint64_t* steps;
  Integers layer;
  int num_layers;
};

extern "C" __global__ void __launch_bounds__(THREADS) post_layer(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_prior_kernel();
  const int64_t layer = p.layer[0];
  if (layer < 0 || layer >= p.num_layers) return;
  store_release(p.steps + layer, load_acquire(p.steps + layer) + 1);
}
