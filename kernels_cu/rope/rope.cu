// Rotary position embedding: pair i of each head, (a, b), becomes (a cos - b sin, b cos + a sin)
// at the angle position * frequency[i]. The pair is channels i and i + ROTARY_DIM / 2, or 2i and
// 2i + 1 if INTERLEAVED. Channels past ROTARY_DIM are copied.
//
// A token's q heads and k heads are numbered as one list. A thread turns the same VECTOR pairs in
// THREAD_HEADS of them, so it finds its cosines and sines once. Memory bounds the speed.
//
// Constants: T, Angle (element types of q and of `angles`), HAS_TABLE, INTERLEAVED, HEAD_DIM,
// ROTARY_DIM, Q_HEADS, K_HEADS, VECTOR (elements per load), THREAD_HEADS.

#include "common/arrays.cuh"
#include "common/ptx/approximate.cuh"
#include "common/ptx/sync.cuh"
#include "common/vector.cuh"

constexpr int PAIRS = ROTARY_DIM / 2;
constexpr int HEADS = Q_HEADS + K_HEADS;
constexpr int HEAD_THREADS = PAIRS / VECTOR;
constexpr int HEADS_AT_ONCE = ceil_div(HEADS, THREAD_HEADS);
constexpr int TOKEN_THREADS = HEADS_AT_ONCE * HEAD_THREADS;
constexpr int SECOND_VECTOR = INTERLEAVED ? VECTOR : PAIRS;  // channels after a thread's first

struct Params {
  Rows<const T> q;
  Rows<const T> k;
  Rows<T> q_out;
  Rows<T> k_out;
  Rows<const Angle> angles;  // [table_rows, cosines then sines] if HAS_TABLE, else frequencies
  Integers positions;
  int64_t table_rows;
  int64_t num_tokens;
  float magnitude;
};

struct Rotation {
  Vector<float, VECTOR> cos, sin;
};

// A position outside the table turns nothing.
template <typename Element>
__device__ Rotation look_up(const Rows<const Element>& table, int64_t rows, int64_t position,
                            int pair) {
  if (position >= 0 && position < rows) {
    const Element* cosines = table.row(position) + pair;
    return {to_floats(load<VECTOR>(cosines)), to_floats(load<VECTOR>(cosines + PAIRS))};
  }
  Rotation identity = {};
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) identity.cos[i] = 1.0f;
  return identity;
}

// Whole turns come off in double: in float, an angle at position 131,071 is off by up to 0.004.
template <typename Element>
__device__ Rotation compute(const Element* frequencies, int64_t position, int pair) {
  constexpr double TURN = 6.283185307179586;
  const auto frequency = load<VECTOR>(frequencies + pair);
  const double turns_per_frequency = position * (1.0 / TURN);
  Rotation rotation;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    const double turns = turns_per_frequency * frequency[i];
    const float angle = float(turns - rint(turns)) * float(TURN);
    rotation.cos[i] = cos_approx(angle);
    rotation.sin[i] = sin_approx(angle);
  }
  return rotation;
}

template <typename Element>
__device__ Rotation rotation_at(const Params& p, const Rows<const Element>& angles,
                                int64_t position, int pair) {
  Rotation rotation;
  if constexpr (HAS_TABLE) {
    rotation = look_up(angles, p.table_rows, position, pair);
  } else {
    rotation = compute(angles.data, position, pair);
  }
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    rotation.cos[i] *= p.magnitude;
    rotation.sin[i] *= p.magnitude;
  }
  return rotation;
}

__device__ void rotate(Vector<T, VECTOR> (&channels)[2], const Rotation& rotation) {
  Vector<float, VECTOR> values[2] = {to_floats(channels[0]), to_floats(channels[1])};
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    const int first = INTERLEAVED ? 2 * i : i, second = first + (INTERLEAVED ? 1 : VECTOR);
    float& a = values[first / VECTOR][first % VECTOR];
    float& b = values[second / VECTOR][second % VECTOR];
    const float turned_a = fmaf(a, rotation.cos[i], -b * rotation.sin[i]);
    b = fmaf(b, rotation.cos[i], a * rotation.sin[i]);
    a = turned_a;
  }
  channels[0] = from_floats<T>(values[0]);
  channels[1] = from_floats<T>(values[1]);
}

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
  const int channel = INTERLEAVED ? 2 * pair : pair;
  release_next_kernel();
  wait_for_prior_kernel();
  if (token >= p.num_tokens) return;

  const int64_t position = p.positions[token];
  Vector<T, VECTOR> channels[THREAD_HEADS][2];
#pragma unroll
  for (int h = 0; h < THREAD_HEADS; ++h) {
    const int head = first_head + h * HEADS_AT_ONCE;
    if (head >= HEADS) break;
    const T* source = head_of(p.q, p.k, token, head);
    channels[h][0] = load<VECTOR>(source + channel);
    channels[h][1] = load<VECTOR>(source + channel + SECOND_VECTOR);
  }
  const Rotation rotation = rotation_at(p, p.angles, position, pair);
#pragma unroll
  for (int h = 0; h < THREAD_HEADS; ++h) {
    const int head = first_head + h * HEADS_AT_ONCE;
    if (head >= HEADS) break;
    T* target = head_of(p.q_out, p.k_out, token, head);
    rotate(channels[h], rotation);
    store(target + channel, channels[h][0]);
    store(target + channel + SECOND_VECTOR, channels[h][1]);
    if (HEAD_DIM > ROTARY_DIM) copy_unturned(target, head_of(p.q, p.k, token, head), pair);
  }
}
