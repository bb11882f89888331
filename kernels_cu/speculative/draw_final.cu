// Draws each request's final token from its residual: first a chunk, then a token in it. One warp
// takes a request; latency bounds it.
//
// Constants: those of residual.cuh.

#include "common/ptx/sync.cuh"
#include "sampling/best.cuh"
#include "speculative/coins.cuh"
#include "speculative/pick.cuh"
#include "speculative/residual.cuh"

struct Params {
  Residuals residuals;
  Rows<const float> masses;  // [batch, chunks]
  Coins coins;
  const int32_t* num_accepted;
  Rows<int32_t> tokens;
};

struct Shared {
  float weights[CHUNK];
};

template <typename Weight>
__device__ Pick choose(int count, float coin, Weight weight_of) {
  if constexpr (RACES) {
    Best best;
    for (int i = threadIdx.x; i < count; i += WARP_SIZE) best.offer(weight_of(i), i);
    return {best.over_warp().index(), 0.0f};
  } else {
    return pick(count, coin, weight_of);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) draw_final(const __grid_constant__ Params p) {
  float* weights = shared_memory<Shared>().weights;
  const int request = blockIdx.x;
  release_next_kernel();
  wait_for_prior_kernel();

  const Residual residual = p.residuals[request];
  const int place = load_word<int32_t>(p.num_accepted + request);
  const Pick chunk = choose(p.residuals.num_chunks(), p.coins.for_chunk(request),
                            [&](int i) { return load_word<float>(p.masses.row(request) + i); });
  const LaneValues own = residual[chunk.index];
#pragma unroll
  for (int i = 0; i < LANE_TOKENS; ++i) weights[TokenRow::token_at(0, i)] = own[i];
  __syncwarp();
  const Pick token =
      choose(CHUNK, p.coins.for_token(request, chunk.fraction), [&](int i) { return weights[i]; });
  const int32_t final_token = chunk.index * CHUNK + token.index;
  if (threadIdx.x == 0) store_word(p.tokens.row(request) + place, final_token);
}
