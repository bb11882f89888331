// Joins a token's attention over the levels of a cascade whose groups hold it. The other levels
// never wrote its row.
//
// The grid's first axis is the token, and a thread takes one vector of one head.
//
// Constants: T (element type), VECTOR (elements per load).

#include "attention/merge.cuh"
#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"

struct Params {
  Rows<const T> outs;      // [level, token, head, width]
  Rows<const float> lses;  // [level, token, head, 1]
  Rows<T> out;
  Rows<float> lse;            // or null
  Integers first_tokens[32];  // for each of cascade.py's MAX_LEVELS
  Integers end_tokens[32];
  int num_levels;
  int num_heads;
  int width;

  __device__ bool holds(int level, int token) const {
    const int64_t first = first_tokens[level][0], end = end_tokens[level][0];
    return first <= token && token < end;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    merge_levels(const __grid_constant__ Params p) {
  const uint32_t token = blockIdx.x, element = (blockIdx.y * THREADS + threadIdx.x) * VECTOR;
  const uint32_t head = element / p.width, column = element % p.width;
  release_next_kernel();
  wait_for_prior_kernel();
  if (head >= p.num_heads) return;

  State<VECTOR> merged;
#pragma unroll 2
  for (int level = 0; level < p.num_levels; ++level) {
    State<VECTOR> parts[2] = {merged,
                              {to_floats(load<VECTOR>(p.outs.row(level, token, head) + column)),
                               load_word<float>(p.lses.row(level, token, head))}};
    if (!p.holds(level, token)) parts[1].lse = -infinity();
    merged = merge(parts);
  }
  if (!p.holds(p.num_levels - 1, token)) return;
  store(p.out.row(token, head) + column, from_floats<T>(merged.values));
  if (p.lse && column == 0) store_word(p.lse.row(token, head), merged.lse);
}
