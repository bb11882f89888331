// Leaves only the chosen experts' scores, scaled to a sum of `routed_scaling_factor`. A block takes
// a token.

#include "tensors.cuh"

struct Params {
  Reals<> scores;
  const Ints<> ids;
  float routed_scaling_factor;
};

extern "C" __global__ void keep_chosen(const __grid_constant__ Params p) {
  const int64_t token = blockIdx.x, top_k = p.ids.all.columns;
  float sum = 1e-20f;
  for (int64_t j = 0; j < top_k; ++j) sum += p.scores(token, p.ids(token, j));
  __syncthreads();
  for (int64_t expert : in_block(p.scores.all.columns)) {
    bool is_chosen = false;
    for (int64_t j = 0; j < top_k; ++j) is_chosen |= p.ids(token, j) == expert;
    p.scores(token, expert) =
        is_chosen ? p.scores(token, expert) / sum * p.routed_scaling_factor : 0;
  }
}
