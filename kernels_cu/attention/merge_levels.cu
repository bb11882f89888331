// Joins a token's attention over the levels of a cascade. Where no group holds it, its mass is
// empty.
//
// The grid's first axis is the token, and a thread takes one vector of one head.
//
// Constants: T (element type), VECTOR (elements per load).

#include "attention/merge.cuh"
#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"

struct Params {
  Rows<const float> outs;    // [level, token, head, width]
  Rows<const float> masses;  // [level, token, head, 2]
  Rows<T> out;
  Rows<float> lse;       // or null
  Integers first_token;  // of the last level's groups; tokens outside them are padding
  Integers end_token;
  bool keeps_padding;
  int num_levels;
  int num_heads;
  int width;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    merge_levels(const __grid_constant__ Params p) {
  const uint32_t token = blockIdx.x, element = (blockIdx.y * THREADS + threadIdx.x) * VECTOR;
  const uint32_t head = element / p.width, column = element % p.width;
  release_next_kernel();
  wait_for_prior_kernel();
  if (head >= p.num_heads) return;

  const int64_t first = p.first_token[0], end = p.end_token[0];
  const bool is_padding = token < first || token >= end;
  State<VECTOR> merged;
#pragma unroll 2
  for (int level = 0; level < p.num_levels; ++level) {
    const State<VECTOR> parts[2] = {merged,
                                    {load<VECTOR>(p.outs.row(level, token, head) + column),
                                     load_word<Mass>(p.masses.row(level, token, head))}};
    merged = merge(parts);
  }
  if (is_padding) merged = {};
  if (p.lse && column == 0) store_word(p.lse.row(token, head), merged.mass.lse());
  if (is_padding && p.keeps_padding) return;
  store(p.out.row(token, head) + column, from_floats<T>(merged.values));
}
