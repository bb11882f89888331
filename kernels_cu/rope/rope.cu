// Rotary position embedding of q and k, as in rotation.cuh. Channels past ROTARY_DIM are copied.
//
// A token's q heads and k heads are numbered as one list. A thread turns the same VECTOR pairs in
// THREAD_HEADS of them, so it finds its cosines and sines once. Memory bounds the speed.
//
// Constants: T (element type), HEAD_DIM, Q_HEADS, K_HEADS, THREAD_HEADS, and those of rotation.cuh.

#include "common/ptx/sync.cuh"
#include "rope/rotation.cuh"

constexpr int HEADS = Q_HEADS + K_HEADS;
constexpr int HEAD_THREADS = PAIRS / VECTOR;
constexpr int HEADS_AT_ONCE = ceil_div(HEADS, THREAD_HEADS);
constexpr int TOKEN_THREADS = HEADS_AT_ONCE * HEAD_THREADS;

struct Params {
  Rows<const T> q;
  Rows<const T> k;
  Rows<T> q_out;
  Rows<T> k_out;
  Angles<Angle> angles;
  int64_t num_tokens;
};

template <typename Element>
__device__ Element* head_of(const Rows<Element>& q, const Rows<Element>& k, int64_t token,
                            int head) {
  return head < Q_HEADS ? q.row(token, head) : k.row(token, head - Q_HEADS);
}

__device__ void copy_unturned(T* target, const T* source, int pair) {
  if (target == source) return;
  for (int channel = ROTARY_DIM + pair; channel < HEAD_DIM; channel += PAIRS) {
    store(target + channel, load<VECTOR>(source + channel));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) rope(const __grid_constant__ Params p) {
  const uint64_t thread = uint64_t(blockIdx.x) * THREADS + threadIdx.x;
  const int64_t token = thread / TOKEN_THREADS;
  const uint32_t token_thread = thread % TOKEN_THREADS;
  const int first_head = token_thread / HEAD_THREADS;
  const int pair = token_thread % HEAD_THREADS * VECTOR;
  const int channel = first_channel_of(pair);
  release_next_kernel();
  wait_for_prior_kernel();
  if (token >= p.num_tokens) return;

  Vector<T, VECTOR> channels[THREAD_HEADS][2];
#pragma unroll
  for (int h = 0; h < THREAD_HEADS; ++h) {
    const int head = first_head + h * HEADS_AT_ONCE;
    if (head >= HEADS) break;
    const T* source = head_of(p.q, p.k, token, head);
    channels[h][0] = load<VECTOR>(source + channel);
    channels[h][1] = load<VECTOR>(source + channel + SECOND_VECTOR);
  }
  const Rotation rotation = p.angles.at(p.angles.position_of(token), pair);
#pragma unroll
  for (int h = 0; h < THREAD_HEADS; ++h) {
    const int head = first_head + h * HEADS_AT_ONCE;
    if (head >= HEADS) break;
    T* target = head_of(p.q_out, p.k_out, token, head);
    auto first = to_floats(channels[h][0]), second = to_floats(channels[h][1]);
    rotation.apply(first, second, p.angles.magnitude);
    store(target + channel, from_floats<T>(first));
    store(target + channel + SECOND_VECTOR, from_floats<T>(second));
    if (HEAD_DIM > ROTARY_DIM) copy_unturned(target, head_of(p.q, p.k, token, head), pair);
  }
}
