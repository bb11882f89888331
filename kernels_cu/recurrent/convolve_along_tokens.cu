// The causal convolution of pieces.cuh where a channel's tokens are adjacent. It follows a launch
// of causal_conv1d.cu that has located the pieces, saved their histories and updated the states.
//
// A warp takes one piece of one channel, and the next warp the next piece. It may start anywhere.
// Its body is made of aligned runs of RUN tokens, which a lane loads with the HALO tokens before
// them. The few tokens before and after the body go one to a lane. x and y are aligned alike.
//
// Constants: RUN, and those of pieces.cuh, where VECTOR is 1.

#include "common/ptx/sync.cuh"
#include "common/warp.cuh"
#include "recurrent/convolution_pieces.cuh"

constexpr int HALO = HISTORY <= 4 ? 4 : 16;
constexpr int TURN = WARP_SIZE * RUN;
constexpr int TURNS = ceil_div(PIECE, TURN);
static_assert(VECTOR == 1 && HISTORY <= HALO && HALO + 2 * RUN <= WARP_SIZE);

struct Params {
  Batch batch;
  Filter filter;
  uint32_t pieces;
};

struct Run {
  Vector<T, HALO> before;
  Vector<T, RUN> own;

  __device__ Vector<T, RUN> convolved(const Taps& taps) const {
    const auto halo = to_floats(before);
    Vector<float, RUN> values = to_floats(own);
    Channels inputs[HISTORY + RUN];
#pragma unroll
    for (int k = 0; k < HISTORY; ++k) inputs[k][0] = halo[HALO - HISTORY + k];
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      inputs[HISTORY + i][0] = values[i];
      values[i] = taps.apply(inputs + i)[0];
    }
    return from_floats<T>(values);
  }
};

// The whole warp must call it.
__device__ void convolve(const Params& p, const Stretch& piece, int index, int channel) {
  const Batch& batch = p.batch;
  const int lane = lane_index(), count = piece.count;
  const T* x = computed_once(batch.x.row(piece.request, 0, channel) + piece.first);
  T* y = computed_once(batch.y.row(piece.request, 0, channel) + piece.first);
  if (piece.is_padding) {
#pragma unroll 1
    for (int token = lane; token < count; token += WARP_SIZE) store_word(y + token, T{});
    return;
  }
  const int body_start = min(HALO + int(uint32_t(batch.x.data - x - HALO) % RUN), count);
  const int body_end = count - uint32_t(count - body_start) % RUN;
  const int first = body_start + lane * RUN;
  const int single = lane < body_start ? lane : body_end + lane - body_start;

  Run runs[TURNS];
#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    const T* source = x + first + turn * TURN;
    if (first + turn * TURN >= body_end) continue;
    runs[turn] = {load_in_pieces<HALO, RUN>(source - HALO), load<RUN>(source)};
  }
  const T* history = computed_once(batch.histories.row(index, 0, channel));
  Vector<T, 1> window[WIDTH] = {};
#pragma unroll
  for (int k = 0; k < WIDTH; ++k) {
    const int row = single + k;  // of the history, or past it of x
    const T* source = row < HISTORY ? history + uint32_t(row * batch.channels) : x + row - HISTORY;
    if (single < count) window[k] = load<1>(source);
  }
  const Taps taps = p.filter.taps(channel);
  __syncwarp();  // in place, a lane overwrites what the next one reads

#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    if (first + turn * TURN < body_end) store(y + first + turn * TURN, runs[turn].convolved(taps));
  }
  Channels inputs[WIDTH];
#pragma unroll
  for (int k = 0; k < WIDTH; ++k) inputs[k] = to_floats(window[k]);
  if (single < count) store(y + single, from_floats<T>(taps.apply(inputs)));
}

extern "C" __global__ void __launch_bounds__(THREADS)
    convolve_along_tokens(const __grid_constant__ Params p) {
  const uint64_t warp = uint64_t(blockIdx.x) * (THREADS / WARP_SIZE) + threadIdx.x / WARP_SIZE;
  const int channel = warp / p.pieces;
  release_next_kernel();
  wait_for_prior_kernel();
  if (channel >= p.batch.channels) return;

  const int index = warp - uint64_t(channel) * p.pieces;
  const Stretch piece = load_word<Stretch>(p.batch.stretches + index);
  if (piece.count > 0) convolve(p, piece, index, channel);
}
