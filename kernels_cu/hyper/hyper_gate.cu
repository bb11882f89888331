// The next block's input from streams that have a gate for each element, and that block's gates:
//
//   x = the mean over i of sigmoid(gates[i]) streams[i],   post = 2 sigmoid(logits / STREAMS)
//
// A thread makes one run of x. Memory bounds the speed.
//
// Constants: those of streams.cuh.

#include "common/activation.cuh"
#include "common/ptx/sync.cuh"
#include "hyper/streams.cuh"

struct Params {
  Rows<const T> streams;  // [token, STREAMS, hidden]
  Rows<const T> gates;    // likewise
  Rows<const T> logits;   // [token, STREAMS], or null
  Rows<T> x;
  Rows<float> post;
  int hidden;
};

extern "C" __global__ void __launch_bounds__(THREADS) hyper_gate(const __grid_constant__ Params p) {
  const int token = blockIdx.x, thread = blockIdx.y * THREADS + threadIdx.x, start = thread * RUN;
  release_next_kernel();
  wait_for_prior_kernel();

  const Runs values = Runs::load(p.streams, token, start, p.hidden);
  const Runs gates = Runs::load(p.gates, token, start, p.hidden);
  if (p.logits && thread < STREAMS) {
    const float logit = to_float(load<1>(p.logits.row(token) + thread)[0]);
    store_word(p.post.row(token) + thread, 2.0f * sigmoid(logit / STREAMS));
  }
  Run<float> mean = {};
#pragma unroll
  for (int i = 0; i < STREAMS; ++i) {
    const Run<float> value = to_floats(values.streams[i]), gate = to_floats(gates.streams[i]);
#pragma unroll
    for (int e = 0; e < RUN; ++e) mean[e] += sigmoid(gate[e]) * value[e] * (1.0f / STREAMS);
  }
  store_run<PIECE>(p.x.row(token), start, p.hidden, from_floats<T>(mean));
}
