// Accepts drafts while they are among the target's candidates, and then takes one of those. One
// warp takes a request, and a lane a draft; latency bounds it.

#include "common/limits.cuh"
#include "common/ptx/sync.cuh"
#include "common/random.cuh"
#include "speculative/chain.cuh"
#include "speculative/float_table.cuh"
#include "speculative/pick.cuh"

struct Params {
  Chains chains;
  Table candidates;  // [batch, drafts + 1, width], the likeliest first
  FloatTable probs;  // likewise
  Floats top_p;
  Seeds seeds;
  int width;
  int window;  // negative for none
  bool draws;
};

struct Request {
  const Params& p;
  int index;

  __device__ float prob(int row, int rank) const { return __saturatef(p.probs(index, row, rank)); }

  // How many of a row's candidates count. The first always does.
  __device__ int num_candidates(int row) const {
    const float top_p = p.top_p[index];
    float mass = 0.0f;
    for (int rank = 1; rank < p.width; ++rank) {
      if (p.probs) mass += prob(row, rank - 1);
      if (p.candidates(index, row, rank) < 0 || (top_p < 1.0f && mass >= top_p)) return rank;
    }
    return p.width;
  }

  __device__ bool has_rank(int row, int rank) const {
    return p.candidates(index, row, rank) == p.chains.drafts(index, row);
  }

  __device__ bool is_candidate(int row) const {
    for (int rank = num_candidates(row) - 1; rank >= 0; --rank) {
      if (has_rank(row, rank)) return true;
    }
    return false;
  }

  // Whether the draft of this row ranks second, and a whole window after it first.
  __device__ bool is_redeemed(int row, int length) const {
    if (p.window < 0 || p.width < 2 || p.window >= length - row || !has_rank(row, 1)) return false;
    const auto is_not_best = [&](int i) { return !has_rank(row + 1 + i, 0); };
    return Chains::first_failure(p.window, is_not_best) == p.window;
  }

  __device__ int draw_rank(int row) const {
    const float coin = p.seeds.for_row(index, RandomStream::verify).uniform(0);
    return pick(num_candidates(row), coin, [&](int rank) { return prob(row, rank); }).index;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    verify_candidates(const __grid_constant__ Params p) {
  const Request request = {p, int(blockIdx.x)};
  release_next_kernel();
  wait_for_prior_kernel();

  const int length = p.chains.length(request.index, MAX_INT32);
  int accepted = Chains::first_failure(length, [&](int i) { return !request.is_candidate(i); });
  if (request.is_redeemed(accepted, length)) accepted += 1 + p.window;
  const int rank = p.draws ? request.draw_rank(accepted) : 0;
  p.chains.accept(request.index, accepted, p.candidates(request.index, accepted, rank));
}
