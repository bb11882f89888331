// g = -exp(a_log) softplus(a + dt_bias) and beta = sigmoid(b), a thread for each entry of g.
//
// The arrays are so small that the launch bounds the speed.
//
// Constants: A, B, ALog, Bias (element types), HEADS, CHANNELS (entries of g for each head).

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"
#include "common/vector.cuh"
#include "recurrent/gates.cuh"

struct Params {
  Rows<const A> a;           // [tokens, HEADS, CHANNELS]
  Rows<const B> b;           // [tokens, HEADS, 1]
  Rows<const ALog> a_log;    // [HEADS, 1]
  Rows<const Bias> dt_bias;  // [HEADS, CHANNELS]
  Rows<float> g;             // like a
  Rows<B> beta;              // like b
  int64_t num_tokens;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    gated_delta_gates(const __grid_constant__ Params p) {
  const int64_t entry = int64_t(blockIdx.x) * THREADS + threadIdx.x;
  const int64_t token = entry / CHANNELS / HEADS;
  const int head = entry / CHANNELS % HEADS, channel = entry % CHANNELS;
  release_next_kernel();
  wait_for_prior_kernel();
  if (token >= p.num_tokens) return;

  const float a = load_float(p.a.row(token, head) + channel), b = load_float(p.b.row(token, head));
  const float g =
      gated_log_decay(a, load_float(p.a_log.row(head)), load_float(p.dt_bias.row(head) + channel));
  store_word(p.g.row(token, head) + channel, g);
  if (channel == 0) store_word(p.beta.row(token, head), from_float<B>(sigmoid(b)));
}
