// The causal convolution of pieces.cuh, with lanes along the channels.
//
// A thread walks through one piece of VECTOR channels, with STEP tokens' loads in flight and the
// last WIDTH inputs in registers. The thread of a request's first piece also updates its state.
// Memory bounds the speed.
//
// In place, a piece would overwrite the next one's history. There the work takes two launches: one
// that only PREPARES, which saves each piece's history and updates the states, and one that only
// CONVOLVES.
//
// Constants: PREPARES, CONVOLVES, STEP, and those of state.cuh.

#include "common/ptx/sync.cuh"
#include "convolution/state.cuh"

struct Params {
  Batch batch;
  Filter filter;
  States states;
  uint32_t channel_blocks;
};

// One thread's channels of a request.
struct Tokens {
  const T* x;
  T* y;
  int64_t x_stride, y_stride;

  __device__ Inputs read(int token) const { return load<VECTOR>(x + token * x_stride); }
  __device__ void write(int token, const Inputs& values) const {
    store(y + token * y_stride, values);
  }

  __device__ void read_step(Inputs (&step)[STEP], int start, int end) const {
    const T* source = x + start * x_stride;
#pragma unroll
    for (int t = 0; t < STEP; ++t) {
      source = computed_once(source);
      if (start + t < end) step[t] = load<VECTOR>(source);
      source += x_stride;
    }
  }
};

// `step` holds the piece's first tokens, and `history` the inputs before them.
__device__ void convolve(const Tokens& tokens, const Piece& piece, const Taps& taps,
                         const Inputs (&history)[WIDTH], Inputs (&step)[STEP]) {
  Channels window[WIDTH];
#pragma unroll
  for (int k = 0; k < HISTORY; ++k) window[k] = to_floats(history[k]);
#pragma unroll 1
  for (int start = piece.start; start < piece.end; start += STEP) {
#pragma unroll
    for (int t = 0; t < STEP; ++t) {
      if (start + t >= piece.end) return;
      window[HISTORY] = to_floats(step[t]);
      tokens.write(start + t, taps.apply(window));
#pragma unroll
      for (int k = 0; k < HISTORY; ++k) window[k] = window[k + 1];
    }
    tokens.read_step(step, start + STEP, piece.end);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    causal_conv1d(const __grid_constant__ Params p) {
  const Batch& batch = p.batch;
  const int index = blockIdx.x / p.channel_blocks;
  const int channel = (blockIdx.x % p.channel_blocks * THREADS + threadIdx.x) * VECTOR;
  release_next_kernel();
  wait_for_prior_kernel();
  if (channel >= batch.channels) return;

  const Taps taps = CONVOLVES ? p.filter.taps(channel) : Taps{};
  const Piece piece = batch.locate(index);
  if (piece.start >= piece.end) return;
  const Tokens tokens = {batch.x.row(piece.request, piece.first, channel),
                         batch.y.row(piece.request, piece.first, channel), batch.x.strides[1],
                         batch.y.strides[1]};
  if (piece.is_padding) {
    for (int token = piece.start; CONVOLVES && token < piece.end; ++token) tokens.write(token, {});
    return;
  }

  Inputs step[STEP], history[WIDTH] = {};
  if (CONVOLVES) tokens.read_step(step, piece.start, piece.end);
  if (!PREPARES) {
#pragma unroll
    for (int k = 0; k < HISTORY; ++k)
      history[k] = load<VECTOR>(batch.histories.row(index, k, channel));
  } else if (piece.start > 0) {
#pragma unroll
    for (int k = 0; k < HISTORY; ++k) history[k] = tokens.read(piece.start - HISTORY + k);
  } else if (p.states.rows > 0) {
    const State state = p.states.of(piece, channel);
#pragma unroll
    for (int k = 0; k < HISTORY; ++k) history[k] = state.earlier(k - HISTORY);
    state.append(tokens.x, tokens.x_stride, piece.length);
  }

  if (CONVOLVES) {
    convolve(tokens, piece, taps, history, step);
  } else {
#pragma unroll
    for (int k = 0; k < HISTORY; ++k) store(batch.histories.row(index, k, channel), history[k]);
  }
}
