// The causal convolution of pieces.cuh, with lanes along the channels.
//
// A thread loads a run of RUN tokens of VECTOR channels at once, with the inputs before them, and a
// block has the RUNS runs of a piece. The thread of a request's first run also updates its state.
// Memory bounds the speed. Threads that looped over longer runs were slower, though they read less.
//
// In place, a piece would overwrite the next one's history. There the work takes two launches: one
// that only PREPARES, which saves each piece's history and updates the states, and one that only
// CONVOLVES.
//
// Constants: PREPARES, CONVOLVES, RUNS, and those of state.cuh.

#include "common/ptx/sync.cuh"
#include "recurrent/convolution_state.cuh"

constexpr int RUN = CONVOLVES ? PIECE / RUNS : 1;
constexpr int RUN_THREADS = THREADS / RUNS;
static_assert(RUNS == 1 || RUN >= HISTORY);

struct Params {
  Batch batch;
  Filter filter;
  States states;
  uint32_t channel_blocks;
};

// One thread's inputs: those before its run, then its own.
struct Window {
  Inputs inputs[HISTORY + RUN];

  // Fills `count` of the COUNT entries from FIRST on.
  template <int FIRST, int COUNT>
  __device__ void read(const T* source, int64_t stride, int count = COUNT) {
#pragma unroll
    for (int t = 0; t < COUNT; ++t) {
      source = computed_once(source);
      if (t < count) inputs[FIRST + t] = load<VECTOR>(source);
      source += stride;
    }
  }

  __device__ void convolve(const Taps& taps, T* y, int64_t stride, int count) const {
    Channels values[HISTORY + RUN];
#pragma unroll
    for (int t = 0; t < HISTORY + RUN; ++t) {
      if (t >= HISTORY + count) break;
      values[t] = to_floats(inputs[t]);
      if (t < HISTORY) continue;
      store(y, from_floats<T>(taps.apply(values + t - HISTORY)));
      y = computed_once(y + stride);  // or the compiler splits the stores
    }
  }
};

// `x` is the request's first token. Only a piece's first run may need more than `x` holds.
__device__ void read_history(const Params& p, Window& window, const Piece& piece, int start,
                             const T* x, int channel) {
  const Batch& batch = p.batch;
  if (!PREPARES && start == piece.start) {
    window.read<0, HISTORY>(batch.histories.row(piece.index, 0, channel), batch.channels);
  } else if (start > 0) {
    window.read<0, HISTORY>(x + (start - HISTORY) * batch.x.strides[1], batch.x.strides[1]);
  } else if (p.states.rows > 0) {
    const State state = p.states.of(piece, channel, batch.num_slots);
#pragma unroll
    for (int k = 0; k < HISTORY; ++k) window.inputs[k] = state.earlier(k - HISTORY);
    state.append(x, batch.x.strides[1], piece.length);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    causal_conv1d(const __grid_constant__ Params p) {
  const Batch& batch = p.batch;
  const int channel =
      (blockIdx.x % p.channel_blocks * RUN_THREADS + threadIdx.x % RUN_THREADS) * VECTOR;
  release_next_kernel();
  wait_for_prior_kernel();

  const Taps taps = CONVOLVES && channel < batch.channels ? p.filter.taps(channel) : Taps{};
  const Piece piece = batch.locate(blockIdx.x / p.channel_blocks);
  if (!CONVOLVES && batch.stretches && channel == 0) batch.hand_on(piece);
  const int start = piece.start + threadIdx.x / RUN_THREADS * RUN;
  const int count = channel < batch.channels ? min(piece.end - start, RUN) : 0;
  Window window = {};
  if (count > 0 && !piece.is_padding) {
    const T* x = batch.x.row(piece.request, piece.first, channel);
    const int64_t stride = batch.x.strides[1];
    if (CONVOLVES) window.read<HISTORY, RUN>(x + start * stride, stride, count);
    read_history(p, window, piece, start, x, channel);
  }
  if (RUNS > 1) __syncthreads();  // in place, a run overwrites the next one's history
  if (count <= 0) return;

  T* y = batch.y.row(piece.request, piece.first + start, channel);
  if (!CONVOLVES) {
#pragma unroll
    for (int k = 0; k < HISTORY; ++k)
      store(batch.histories.row(piece.index, k, channel), window.inputs[k]);
  } else if (piece.is_padding) {
#pragma unroll 1
    for (int t = 0; t < count; ++t) store(y + t * batch.y.strides[1], Inputs{});
  } else {
    window.convolve(taps, y, batch.y.strides[1], count);
  }
}
