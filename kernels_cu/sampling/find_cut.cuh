// Finds where the filters cut each row, given its chunk summaries. A team takes a row.
//
// Latency bounds it, but for top-p on a flat row: the team then reads most of the row four times.
//
// Constants: those of candidates.cuh.
#pragma once

#include "sampling/filters.cuh"
#include "sampling/row_cut.cuh"

struct Params {
  Distributions distributions;
  const ChunkSummary* summaries;  // [rows, chunks]
  RowFilters filters;
  RowCut* cuts;  // [rows]
};

template <typename Team>
__device__ RowCut cut_of(Candidates<Team>& candidates, Filters filters) {
  const float top = candidates.top;
  if (top < LEAST_VALUE) return {LEAST_VALUE, LEAST_VALUE, 1.0f, -1};
  if (candidates.temperature.is_greedy()) return {top, top, 1.0f, candidates.top_token()};
  const float nucleus = filters.apply_all_but_top_p(candidates);
  if (nucleus < infinity()) candidates.raise_floor(candidates.nucleus_cut(nucleus));
  return {candidates.floor, top, candidates.mass(), -1};
}

template <typename Team>
__device__ void write_cut(const Params& p, int row, Filters filters, CandidateStorage& storage,
                          Team team) {
  const ChunkSummary* summaries = p.summaries + int64_t(row) * p.distributions.num_chunks();
  Candidates<Team> candidates(p.distributions, row, summaries, storage, team);
  const RowCut cut = cut_of(candidates, filters);
  if (team.takes(0) && threadIdx.x == 0) store_word(p.cuts + row, cut);
}
