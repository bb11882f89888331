// x weight^T to the precision of float32, whatever the operands' types: the sums over one split of
// the depth, which moe/router_sum.cu adds up.
//
// A warp takes 16 tokens and EXPERT_TILES times 8 experts. A block's warps take other tokens, and
// so share the weight in L1. Latency bounds the speed with few tokens, and with many, cutting the
// weight into terms.
//
// Constants: T, Weight (element types), PIECE (elements that rows are aligned to), EXPERT_TILES.

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"
#include "common/run_product.cuh"

struct Params {
  Rows<const T> x;            // [token, depth]
  Rows<const Weight> weight;  // [expert, depth]
  Rows<float> partials;       // [split, token, expert]
  int tokens;
  int experts;
  int depth;
  int split_depth;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    router_product(const __grid_constant__ Params p) {
  const int first_token = (blockIdx.x * (THREADS / WARP_SIZE) + threadIdx.x / WARP_SIZE) * FRAGMENT;
  const int first_expert = blockIdx.y * EXPERT_TILES * RUN_ROWS, split = blockIdx.z;
  const auto own_row = [](const auto& array, int first, int count) {
    return first + run_row() < count ? array.row(first + run_row()) : nullptr;
  };
  release_next_kernel();
  wait_for_prior_kernel();
  if (first_token >= p.tokens) return;

  Accumulator<RUN_ROWS> sums[EXPERT_TILES] = {};
  const int end = min((split + 1) * p.split_depth, p.depth);
  for (int step = split * p.split_depth; step < end; step += RUN_STEP) {
    const auto run_of = [&](const auto* row) {
      return load_run<PIECE>(row, step + run_start(), end);
    };
    Run<Weight> weights[EXPERT_TILES];
#pragma unroll
    for (int tile = 0; tile < EXPERT_TILES; ++tile) {
      weights[tile] = run_of(own_row(p.weight, first_expert + tile * RUN_ROWS, p.experts));
    }
    const Terms<T> upper(run_of(own_row(p.x, first_token, p.tokens)));
    const Terms<T> lower(run_of(own_row(p.x, first_token + RUN_ROWS, p.tokens)));
#pragma unroll
    for (int tile = 0; tile < EXPERT_TILES; ++tile) {
      multiply_terms(sums[tile], upper, lower, Terms<Weight>(weights[tile]));
    }
  }

#pragma unroll
  for (int tile = 0; tile < EXPERT_TILES; ++tile) {
    const auto& own = sums[tile];
#pragma unroll
    for (int e = 0; e < own.ENTRIES; ++e) {
      const int token = first_token + own.row(e);
      const int expert = first_expert + tile * RUN_ROWS + own.column(e);
      if (token < p.tokens && expert < p.experts) {
        store_word(p.partials.row(split, token) + expert, own[e]);
      }
    }
  }
}
