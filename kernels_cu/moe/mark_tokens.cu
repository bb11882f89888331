// Gives each token its own number, or -1 if none of its choices is an expert here.
//
// Constants: those of moe/choices.cuh.

#include "common/ptx/sync.cuh"
#include "moe/choices.cuh"

struct Params {
  Choices experts;
  int* marks;
  int tokens;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    mark_tokens(const __grid_constant__ Params p) {
  const int token = blockIdx.x * THREADS + threadIdx.x, top_k = p.experts.top_k.value;
  release_next_kernel();
  wait_for_prior_kernel();
  if (token >= p.tokens) return;

  bool is_used = false;
  for (int j = 0; j < top_k; ++j) is_used |= p.experts[token * top_k + j] >= 0;
  store_word(p.marks + token, is_used ? token : -1);
}
