// Draws a token from each row, given its chunk summaries. One block takes a row; latency bounds it.
//
// Top-k and min-p each raise a floor on the value. Top-p needs no cut: a drawn token is in the
// nucleus if the mass of the more likely tokens is below top_p. If it is not, neither is any less
// likely token, so the floor rises past it and the block draws again. A rejection halves the mass
// on average. The summaries alone usually prove that a token is in, with no second read of the row.
//
// Constants: those of candidates.cuh.

#include "common/ptx/sync.cuh"
#include "common/random.cuh"
#include "sampling/filters.cuh"

struct Params {
  Distributions distributions;
  const ChunkSummary* summaries;  // [results, chunks]
  Rows<int32_t> tokens;           // [results, 1]
  Seeds seeds;
  RowFilters filters;
};

struct Shared {
  Candidates::Storage candidates;
};

// A race: of weights that are each divided by an exponential random number, one comes out largest
// in proportion to its size. Unlike a running sum, that cannot fall short through rounding.
__device__ int draw(Candidates& candidates, const Random& random, uint32_t round) {
  const uint32_t first_index = round * (CHUNK + MAX_CHUNKS);
  const int chunk = candidates.best_chunk([&](int chunk, float mass) {
    return mass * rcp_approx(random.exponential(first_index + CHUNK + chunk));
  });
  return candidates.best_token(chunk, [&](int token, float value) {
    const float weight = candidates.temperature.weight(value, candidates.top);
    return weight * rcp_approx(random.exponential(first_index + token % CHUNK));
  });
}

// `nucleus` is the mass that the tokens more likely than the result must stay below.
__device__ int draw_from_nucleus(Candidates& candidates, const Random& random, float nucleus) {
  for (uint32_t round = 0;; ++round) {
    const int token = draw(candidates, random, round);
    if (nucleus == infinity()) return token;
    const float value = candidates.row[token], above = next_above(value);
    if (value == candidates.top || candidates.mass_of_chunks_reaching(above) < nucleus)
      return token;
    candidates.raise_floor(above);
    if (candidates.mass() < nucleus) return token;
  }
}

__device__ int choose_token(Candidates& candidates, Filters filters, const Random& random) {
  if (candidates.row.size == 0) return -1;
  if (candidates.top < LEAST_VALUE) return 0;
  if (candidates.temperature.is_greedy()) return candidates.top_token();
  return draw_from_nucleus(candidates, random, filters.apply_all_but_top_p(candidates));
}

// Two blocks to an SM, so that a batch of 256 runs in one wave.
extern "C" __global__ void __launch_bounds__(THREADS, 2) sample(const __grid_constant__ Params p) {
  const int result = blockIdx.x;
  release_next_kernel();
  wait_for_prior_kernel();

  const Filters filters = p.filters[result];
  const Random random = p.seeds.for_row(result, RandomStream::sample);
  Candidates candidates(p.distributions, p.summaries, result, shared_memory<Shared>().candidates);
  const int32_t token = choose_token(candidates, filters, random);
  if (threadIdx.x == 0) store_word(p.tokens.row(result), token);
}
