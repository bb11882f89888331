// The causal convolution of pieces.cuh where a channel's tokens are adjacent. It follows a launch
// of causal_conv1d.cu that has saved the histories and updated the states.
//
// A warp takes one piece of one channel. Each lane loads a run of RUN tokens for each of TURNS
// turns, and gets the inputs before it from its neighbours. A piece may start anywhere, so runs are
// counted from the aligned address before it, and those at its edges go by the element. x and y are
// aligned alike. Memory bounds the speed.
//
// Constants: RUN, and those of pieces.cuh, where VECTOR is 1.

#include "common/ptx/sync.cuh"
#include "convolution/pieces.cuh"

constexpr int WARPS = THREADS / WARP_SIZE;
constexpr int TURN = WARP_SIZE * RUN;
constexpr int TURNS = ceil_div(PIECE + RUN - 1, TURN);
static_assert(VECTOR == 1 && HISTORY <= WARP_SIZE);

using Run = Vector<T, RUN>;

struct Params {
  Batch batch;
  Filter filter;
  uint32_t channel_blocks;
};

// One channel of a piece. Tokens are counted from its start.
struct Tokens {
  const T* x;
  T* y;
  const T* history_end;
  int history_stride;
  int count;

  __device__ bool holds_run(int first) const { return first >= 0 && first + RUN <= count; }

  __device__ Run read_by_element(int first) const {
    Run run = {};
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      const int token = first + i;
      const T* source = token < 0 ? history_end + token * history_stride : x + token;
      if (token >= -HISTORY && token < count) run[i] = load<1>(source)[0];
    }
    return run;
  }

  __device__ void write(int first, const Run& run) const {
    if (holds_run(first)) {
      store(y + first, run);
    } else if (first < count) {
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        if (first + i >= 0 && first + i < count) store_word(y + first + i, run[i]);
      }
    }
  }
};

// `before` is the lane's run of the turn before. The whole warp must call it.
__device__ Run convolve(const Taps& taps, const Run& before, const Run& run) {
  const int lane = threadIdx.x % WARP_SIZE;
  const auto previous = to_floats(before), current = to_floats(run);
  Channels inputs[HISTORY + RUN];
#pragma unroll
  for (int back = 1; back <= HISTORY; ++back) {
    const int lanes = ceil_div(back, RUN), i = lanes * RUN - back;
    const float passed = lane + lanes < WARP_SIZE ? current[i] : previous[i];
    inputs[HISTORY - back][0] = __shfl_sync(FULL_WARP, passed, lane - lanes);
  }
  Vector<float, RUN> results;
#pragma unroll
  for (int i = 0; i < RUN; ++i) {
    inputs[HISTORY + i][0] = current[i];
    results[i] = taps.apply(inputs + i)[0];
  }
  return from_floats<T>(results);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    convolve_along_tokens(const __grid_constant__ Params p) {
  const Batch& batch = p.batch;
  const int channel = blockIdx.x % p.channel_blocks * WARPS + threadIdx.x / WARP_SIZE;
  release_next_kernel();
  wait_for_prior_kernel();
  if (channel >= batch.channels) return;

  const Taps taps = p.filter.taps(channel);
  const Piece piece = batch.locate(blockIdx.x / p.channel_blocks);
  if (piece.start >= piece.end) return;
  const Tokens tokens = {batch.x.row(piece.request, 0, channel) + piece.first + piece.start,
                         batch.y.row(piece.request, 0, channel) + piece.first + piece.start,
                         batch.histories.row(piece.index, HISTORY, channel), batch.channels,
                         piece.end - piece.start};
  const int shift = uint32_t(tokens.x - batch.x.data) % RUN;
  const int first = threadIdx.x % WARP_SIZE * RUN - shift;
  if (piece.is_padding) {
    for (int token = first; token < tokens.count; token += TURN) tokens.write(token, {});
    return;
  }

  Run runs[1 + TURNS] = {};
#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    const int token = first + turn * TURN;
    if (tokens.holds_run(token)) runs[1 + turn] = load<RUN>(tokens.x + token);
  }
#pragma unroll
  for (int turn = -1; turn < TURNS; ++turn) {
    const int token = first + turn * TURN;
    const bool is_needed = token + RUN > -HISTORY && token < tokens.count;
    if (is_needed && !tokens.holds_run(token)) runs[1 + turn] = tokens.read_by_element(token);
  }
#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    if (turn * TURN - shift >= tokens.count) break;
    tokens.write(first + turn * TURN, convolve(taps, runs[turn], runs[1 + turn]));
  }
}
