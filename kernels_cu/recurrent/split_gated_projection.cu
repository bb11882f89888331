// Takes apart Qwen3-Next's fused projections, which hold [q, k, v, z] and [b, a] per key head.
//
// A thread moves VECTOR elements of qkvz, and the first of each key head also move an entry of b
// and of a. Memory bounds the speed.
//
// Constants: T, Gate (element types), KEY_HEADS, GROUP (heads per key head), KEY_DIM, VALUE_DIM,
// VECTOR.

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"
#include "common/vector.cuh"

constexpr int VALUES = GROUP * VALUE_DIM;  // of one key head
constexpr int HEAD_THREADS = 2 * (KEY_DIM + VALUES) / VECTOR;

struct Params {
  Rows<const T> qkvz;
  Rows<const Gate> ba;
  Rows<T> qkv;
  Rows<T> z;
  Rows<Gate> b;
  Rows<Gate> a;
  int64_t num_tokens;
};

__device__ T* target_of(const Params& p, int64_t token, int key_head, int column) {
  if (column < 2 * KEY_DIM) {
    return p.qkv.row(token) + (column / KEY_DIM * KEY_HEADS + key_head) * KEY_DIM +
           column % KEY_DIM;
  }
  column -= 2 * KEY_DIM;
  if (column < VALUES)
    return p.qkv.row(token) + 2 * KEY_HEADS * KEY_DIM + key_head * VALUES + column;
  column -= VALUES;
  return p.z.row(token, key_head * GROUP + column / VALUE_DIM) + column % VALUE_DIM;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    split_gated_projection(const __grid_constant__ Params p) {
  const int64_t thread = int64_t(blockIdx.x) * THREADS + threadIdx.x;
  const int64_t token = thread / (KEY_HEADS * HEAD_THREADS);
  const int in_token = thread % (KEY_HEADS * HEAD_THREADS);
  const int key_head = in_token / HEAD_THREADS, place = in_token % HEAD_THREADS;
  release_next_kernel();
  wait_for_prior_kernel();
  if (token >= p.num_tokens) return;

  const auto values = load<VECTOR>(p.qkvz.row(token) + in_token * VECTOR);
  if (place < 2 * GROUP) {
    Gate* row = place < GROUP ? p.b.row(token) : p.a.row(token);
    const auto gate = load<1>(p.ba.row(token) + key_head * 2 * GROUP + place);
    store(row + key_head * GROUP + place % GROUP, gate);
  }
  store(target_of(p, token, key_head, place * VECTOR), values);
}
