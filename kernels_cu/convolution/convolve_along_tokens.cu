// The causal convolution of pieces.cuh where a channel's tokens are adjacent. It follows a launch
// of causal_conv1d.cu that has saved the histories and updated the states.
//
// A warp walks through one piece of one channel, a token to a lane, and lanes pass their inputs on
// by shuffles. A request may start anywhere in a row, so elements are loaded one by one, STEP of
// them in flight per lane.
//
// Constants: STEP, and those of pieces.cuh, where VECTOR is 1.

#include "common/ptx/sync.cuh"
#include "convolution/pieces.cuh"

constexpr int WARPS = THREADS / WARP_SIZE;
static_assert(VECTOR == 1 && HISTORY <= WARP_SIZE);

struct Params {
  Batch batch;
  Filter filter;
  uint32_t channel_blocks;
};

// `previous` is the lane's input a whole warp of tokens before its `current` one.
__device__ Vector<T, 1> convolve(const Taps& taps, float previous, float current) {
  const int lane = threadIdx.x % WARP_SIZE;
  Channels window[WIDTH];
  window[HISTORY][0] = current;
#pragma unroll
  for (int back = 1; back <= HISTORY; ++back) {
    const float passed = lane + back < WARP_SIZE ? current : previous;
    window[HISTORY - back][0] = __shfl_sync(FULL_WARP, passed, lane - back);
  }
  return taps.apply(window);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    convolve_along_tokens(const __grid_constant__ Params p) {
  const Batch& batch = p.batch;
  const int index = blockIdx.x / p.channel_blocks, lane = threadIdx.x % WARP_SIZE;
  const int channel = blockIdx.x % p.channel_blocks * WARPS + threadIdx.x / WARP_SIZE;
  release_next_kernel();
  wait_for_prior_kernel();
  if (channel >= batch.channels) return;

  const Taps taps = p.filter.taps(channel);
  const Piece piece = batch.locate(index);
  if (piece.start >= piece.end) return;
  const T* x = batch.x.row(piece.request, 0, channel) + piece.first + piece.start + lane;
  T* y = batch.y.row(piece.request, 0, channel) + piece.first + piece.start + lane;
  const int count = piece.end - piece.start;
  if (piece.is_padding) {
    for (int token = 0; token + lane < count; token += WARP_SIZE) store_word(y + token, T{});
    return;
  }

  const int k = lane - (WARP_SIZE - HISTORY);
  float previous = k < 0 ? 0.0f : to_float(load<1>(batch.histories.row(index, k, channel))[0]);
#pragma unroll 1
  for (int done = 0; done < count; done += STEP * WARP_SIZE) {
    const int left = count - done - lane;
    Vector<T, 1> step[STEP] = {};
#pragma unroll
    for (int s = 0; s < STEP; ++s) {
      if (s * WARP_SIZE < left) step[s] = load<1>(x + done + s * WARP_SIZE);
    }
#pragma unroll
    for (int s = 0; s < STEP; ++s) {
      const float current = to_float(step[s][0]);
      const auto result = convolve(taps, previous, current);
      if (s * WARP_SIZE < left) store(y + done + s * WARP_SIZE, result);
      previous = current;
    }
  }
}
