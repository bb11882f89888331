// out = sum of exp(lses[i] - lse) * outs[i], with lse = log(sum of exp(lses[i])).
//
// ROW_THREADS lanes share a row, one head of one token. Memory bounds the speed.
//
// Constants: T, VECTOR (elements per load), ROW_THREADS, IS_STACKED (all parts are in one array).

#include "attention/merge.cuh"
#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"

struct Params {
  Rows<const T> outs[8];      // each [part, token, head, width]
  Rows<const float> lses[8];  // each [part, token, head, 1]
  Rows<T> out;
  Rows<float> lse;
  Rows<const uint8_t> mask;  // [token, 1], or null
  float log_base;            // what makes the log-sum-exps natural
  int num_parts;
  int num_tokens;
  int num_heads;
  int width;
};

__device__ float load_lse(const Params& p, uint32_t part, uint32_t token, uint32_t head) {
  return load_word<float>(p.lses[IS_STACKED ? 0 : part].row(part, token, head));
}

__device__ State<VECTOR> load_part(const Params& p, uint32_t part, uint32_t token, uint32_t head,
                                   int column) {
  const auto values = load<VECTOR>(p.outs[IS_STACKED ? 0 : part].row(part, token, head) + column);
  const float lse = load_lse(p, part, token, head);
  return {to_floats(values), {lse * p.log_base, isinf(lse) ? 0.0f : 1.0f}};
}

__device__ State<VECTOR> merge_parts(const Params& p, uint32_t token, uint32_t head, int column) {
  State<VECTOR> merged;
  for (int part = 0; part < p.num_parts; part += 2) {
    State<VECTOR> states[3] = {merged, load_part(p, part, token, head, column)};
    if (part + 1 < p.num_parts) states[2] = load_part(p, part + 1, token, head, column);
    merged = merge(states);
  }
  return merged;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    merge_states(const __grid_constant__ Params p) {
  const uint32_t row = blockIdx.x * (THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS;
  const uint32_t token = row / p.num_heads, head = row % p.num_heads;
  const int first_column = threadIdx.x % ROW_THREADS * VECTOR;
  const int end = token < p.num_tokens ? p.width : 0;
  release_next_kernel();
  wait_for_prior_kernel();

  float lse;
  for (int column = first_column; column < end; column += ROW_THREADS * VECTOR) {
    const bool is_copied = p.mask && p.num_parts > 0 && !load_word<uint8_t>(p.mask.row(token));
    const State<VECTOR> merged =
        is_copied ? load_part(p, 0, token, head, column) : merge_parts(p, token, head, column);
    lse = is_copied ? load_lse(p, 0, token, head) : merged.mass.lse() / p.log_base;
    store(p.out.row(token, head) + column, from_floats<T>(merged.values));
  }
  __syncwarp();  // `lse` may be one of `lses`, which the row's other lanes read
  if (first_column == 0 && end > 0) store_word(p.lse.row(token, head), lse);
}
