// logits = bias + the splits of moe/router_product.cu, in their order. A thread makes one logit.

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"

struct Params {
  Rows<const float> partials;  // [split, token, expert]
  Floats bias;
  Rows<float> logits;
  int experts;
  int splits;
};

extern "C" __global__ void __launch_bounds__(THREADS) router_sum(const __grid_constant__ Params p) {
  const int token = blockIdx.x, expert = blockIdx.y * THREADS + threadIdx.x;
  release_next_kernel();
  wait_for_prior_kernel();
  if (expert >= p.experts) return;

  float logit = p.bias[expert];
#pragma unroll 16
  for (int split = 0; split < p.splits; ++split) {
    logit += load_word<float>(p.partials.row(split, token) + expert);
  }
  store_word(p.logits.row(token) + expert, logit);
}
