// The update of streams.cuh, and if it NORMALIZES, also the RMS norm of each new stream.
//
// A block takes a token. Memory bounds the speed.
//
// Constants: those of token_block.cuh.

#include "common/ptx/sync.cuh"
#include "hyper/token_block.cuh"

struct Params {
  Rows<const T> streams;  // [token, STREAMS, hidden]
  Update update;
  Norm norm;
  Rows<T> normed;  // like the streams
  int hidden;
};

struct Shared {
  float squares[STREAMS][WARPS];
};

extern "C" __global__ void __launch_bounds__(THREADS) hyper_mix(const __grid_constant__ Params p) {
  const int token = blockIdx.x;
  release_next_kernel();
  wait_for_prior_kernel();

  Mixer mix;
  mix.load(p.update, token);
  Runs runs[TILES];
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    const Run<T> y = load_run<PIECE>(p.update.y.row(token), own_start(tile), p.hidden);
    runs[tile] = mix(Runs::load(p.streams, token, own_start(tile), p.hidden), y);
  }
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    runs[tile].store(p.update.new_streams, token, own_start(tile), p.hidden);
  }
#pragma unroll
  for (int i = 0; NORMALIZES && i < STREAMS; ++i) {
    p.norm.write(p.normed.row(token, i), i, p.hidden, shared_memory<Shared>().squares[i],
                 [&](int tile) { return runs[tile].streams[i]; });
  }
}
