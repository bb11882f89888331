// Each choice's expert, from choices that are sorted into blocks of one expert each.

#include "tensors.cuh"

struct Params {
  const Ints<> sorted_token_ids;
  const Ints<> expert_ids;
  const Ints<> num_tokens_post_padded;
  Ints<> ids;
  Positive moe_block_size;
};

extern "C" __global__ void unsort_choices(const __grid_constant__ Params p) {
  for (int64_t row : in_grid(lesser(p.num_tokens_post_padded[0], p.sorted_token_ids.all.rows))) {
    p.ids[p.sorted_token_ids[row]] = p.expert_ids[row / p.moe_block_size];
  }
}
