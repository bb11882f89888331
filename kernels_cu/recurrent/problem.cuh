// What the recurrent and the chunked kernel share: the arguments, and the requests in them.
//
// For each head and token, with a state S of [KEY_DIM, VALUE_DIM]:
//   S = exp(g) S;   u = beta (v - S^T k);   S += k u^T;   out = scale S^T q
// Without DELTA, u is v and g is minus the head's slope: plain linear attention. Or if
// SELECTIVE, it is Mamba-2: g gives a time step, which scales both u and the head's rate of decay,
// and the output gains skip v. With VALUE_MAJOR, a state lies in memory as S^T.
//
// Constants: T, State, Decay, Beta, ALog, Bias (element types), HEADS, KEY_HEADS, KEY_DIM,
// VALUE_DIM, DELTA, PER_CHANNEL (g has an entry per key channel), GATED (g and beta come before
// their gates), NORMALIZES (q and k), SELECTIVE, VALUE_MAJOR.
#pragma once

#include "common/offsets.cuh"
#include "common/table.cuh"
#include "common/vector.cuh"
#include "recurrent/gates.cuh"

constexpr float NORM_EPS = 1e-6f;
constexpr int STRIP_COLUMNS = 16;  // of a state, that one warp of the chunked kernel holds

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
  Offsets cu_seqlens;
  Table state_indices;  // [requests, num_kept]
  Integers num_accepted;
  Integers layer;
  uint8_t* failures;  // [requests, HEADS, strips of STRIP_COLUMNS]: see `failure`
  int num_kept;       // states per request, if one is kept for each token
  int num_requests;
  int num_slots;
  int num_layers;
  int max_recurrent_tokens;  // longer requests are left to the chunked kernel
  float scale;
  bool are_all_fresh;  // stands in for a null has_initial_state
  Floats rates;        // [HEADS], only if SELECTIVE
  Floats skips;        // likewise
  float min_step;
  float max_step;

  __device__ int slot(int request, int kept) const {
    return state_indices ? state_indices.index_below(num_slots, request, kept) : request;
  }

  __device__ Request request(int index) const {
    const Span tokens = cu_seqlens ? cu_seqlens.span(index) : Span{index, index + 1};
    const int64_t kept = num_accepted[index], in_layer = layer[0];
    const bool exists = kept >= 0 && kept < num_kept && in_layer >= 0 && in_layer < num_layers;
    return {tokens.begin, tokens.end - tokens.begin, exists ? slot(index, kept) : -1};
  }

  __device__ bool is_chunked(const Request& request) const {
    return request.slot >= 0 && request.tokens > max_recurrent_tokens;
  }

  // Whether the chunked kernel's 16-bit operands left their range, or met a NaN, in a column's
  // strip. It then leaves the state as it was, and the recurrent kernel does those columns again.
  __device__ uint8_t* failure(int request, int head, int column) const {
    const int64_t strips = (int64_t(request) * HEADS + head) * (VALUE_DIM / STRIP_COLUMNS);
    return failures + strips + column / STRIP_COLUMNS;
  }

  __device__ bool starts_from_zero(int request) const {
    return has_initial_state ? !load_word<uint8_t>(has_initial_state.row(request)) : are_all_fresh;
  }
};

__device__ inline int key_head_of(int head) { return head / (HEADS / KEY_HEADS); }

// A NaN stays one.
__device__ inline float time_step(const Params& p, Decay g, int head) {
  const float step = GATED ? softplus(to_float(g) + load_float(p.dt_bias.row(head))) : to_float(g);
  return step < p.min_step ? p.min_step : at_most(step, p.max_step);
}

// The logarithms of decay that N entries of g stand for, from this key channel on.
template <int N>
__device__ Vector<float, N> log_decays(const Params& p, const Vector<Decay, N>& g, int head,
                                       int channel) {
  Vector<float, N> logs = to_floats(g);
  if constexpr (SELECTIVE) {
    logs[0] = p.rates[head] * time_step(p, g[0], head);
  } else if constexpr (GATED) {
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
