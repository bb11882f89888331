// Draws a token from a row, given its chunk summaries. One block does it.
//
// Top-k and min-p each raise a floor on the value. Top-p needs no cut: a drawn token is in the
// nucleus if the mass of the more likely tokens is below top_p. If it is not, neither is any less
// likely token, so the floor rises past it and the block draws again. A rejection halves the mass
// on average. The summaries alone usually prove that a token is in, with no second read of the row.
//
// Constants: those of candidates.cuh.
#pragma once

#include "common/random.cuh"
#include "sampling/filters.cuh"

// A race: of weights that are each divided by an exponential random number, one comes out largest
// in proportion to its size. Unlike a running sum, that cannot fall short through rounding.
__device__ int draw(Candidates<>& candidates, const Random& random, uint32_t round) {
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
__device__ int draw_from_nucleus(Candidates<>& candidates, const Random& random, float nucleus) {
  for (uint32_t round = 0;; ++round) {
    const int token = draw(candidates, random, round);
    if (nucleus == infinity()) return token;
    const float value = candidates.row[token], above = next_above(value);
    if (value == candidates.top) return token;
    if (candidates.mass_of_chunks_reaching(above) < nucleus) return token;
    candidates.raise_floor(above);
    if (candidates.mass() < nucleus) return token;
  }
}

__device__ int choose_token(Candidates<>& candidates, Filters filters, const Random& random) {
  if (candidates.row.size == 0) return -1;
  if (candidates.top < LEAST_VALUE) return 0;
  if (candidates.temperature.is_greedy()) return candidates.top_token();
  return draw_from_nucleus(candidates, random, filters.apply_all_but_top_p(candidates));
}
