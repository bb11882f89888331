// What the recurrent and the chunked kernel share: the arguments, and the requests in them.
//
// For each head and token, with a state S of [KEY_DIM, VALUE_DIM]:
//   S = exp(g) S;   u = beta (v - S^T k);   S += k u^T;   out = scale S^T q
// Without DELTA, u is v and g is minus the head's slope: plain linear attention.
//
// Constants: T, State, Decay, Beta, ALog, Bias (element types), HEADS, KEY_HEADS, KEY_DIM,
// VALUE_DIM, DELTA, PER_CHANNEL (g has an entry per key channel), GATED (g and beta come before
// their gates), NORMALIZES (q and k).
#pragma once

#include "common/table.cuh"
#include "common/vector.cuh"
#include "recurrent/gates.cuh"

constexpr float NORM_EPS = 1e-6f;

struct Request {
  int first_token;
  int tokens;
  int slot;  // of the state that it starts from; negative for padding
};

struct Params {
  Rows<const T> q;                        // [tokens, KEY_HEADS, KEY_DIM]
  Rows<const T> k;                        // likewise
  Rows<const T> v;                        // [tokens, HEADS, VALUE_DIM]
  Rows<T> out;                            // likewise
  Rows<const Decay> g;                    // [tokens, HEADS, KEY_DIM or 1]
  Rows<const Beta> beta;                  // [tokens, HEADS, 1]
  Rows<const ALog> a_log;                 // [HEADS, 1]
  Rows<const Bias> dt_bias;               // [HEADS, KEY_DIM or 1]
  Rows<const State> states;               // [layers, slots, HEADS, KEY_DIM, VALUE_DIM]
  Rows<State> new_states;                 // likewise, and as a rule the same array
  Rows<const uint8_t> has_initial_state;  // [requests, 1]
  Integers cu_seqlens;
  Table state_indices;  // [requests, num_kept]
  Integers num_accepted;
  Integers layer;
  int num_kept;  // states per request, if one is kept for each token
  int num_tokens;
  int num_requests;
  int num_slots;
  int num_layers;
  int max_recurrent_tokens;  // longer requests are left to the chunked kernel
  float scale;
  bool are_all_fresh;  // stands in for a null has_initial_state

  __device__ int token_boundary(int request) const {
    if (cu_seqlens.data == nullptr) return request;
    return min(max(cu_seqlens[request], int64_t(0)), int64_t(num_tokens));
  }

  __device__ int slot(int request, int kept) const {
    return state_indices ? state_indices.index_below(num_slots, request, kept) : request;
  }

  // The rows after the last request count as one more, which is padding.
  __device__ Request request(int index) const {
    const int first = token_boundary(index);
    if (index == num_requests) return {first, num_tokens - first, -1};
    const int64_t kept = num_accepted[index], in_layer = layer[0];
    const bool exists = kept >= 0 && kept < num_kept && in_layer >= 0 && in_layer < num_layers;
    return {first, max(token_boundary(index + 1) - first, 0), exists ? slot(index, kept) : -1};
  }

  __device__ bool is_chunked(const Request& request) const {
    return request.slot >= 0 && request.tokens > max_recurrent_tokens;
  }

  __device__ bool starts_from_zero(int request) const {
    return has_initial_state ? !load_word<uint8_t>(has_initial_state.row(request)) : are_all_fresh;
  }
};

__device__ inline int key_head_of(int head) { return head / (HEADS / KEY_HEADS); }

// The logarithms of decay that N entries of g stand for, from this key channel on.
template <int N>
__device__ Vector<float, N> log_decays(const Params& p, const Vector<Decay, N>& g, int head,
                                       int channel) {
  Vector<float, N> logs = to_floats(g);
  if constexpr (GATED) {
    const float a_log = load_float(p.a_log.row(head));
    const auto dt_bias = to_floats(load<N>(p.dt_bias.row(head) + channel));
#pragma unroll
    for (int i = 0; i < N; ++i) logs[i] = gated_log_decay(logs[i], a_log, dt_bias[i]);
  } else if constexpr (!DELTA) {
    logs[0] = -logs[0];
  }
  return logs;
}

__device__ inline float strength(Beta beta) {
  return GATED ? sigmoid(to_float(beta)) : to_float(beta);
}

// What a row of q or k is multiplied by, given the sum of its squares.
__device__ inline float norm_factor(float squares) {
  return NORMALIZES ? rsqrtf(squares + NORM_EPS) : 1.0f;
}
