// Finds where the filters cut each row, given its chunk summaries. One block takes a row.
//
// Latency bounds it, but for top-p on a flat row: the block then reads most of the row four times.
//
// Constants: those of candidates.cuh.

#include "common/ptx/sync.cuh"
#include "sampling/filters.cuh"
#include "sampling/row_cut.cuh"

struct Params {
  Distributions distributions;
  const ChunkSummary* summaries;  // [rows, chunks]
  RowFilters filters;
  RowCut* cuts;  // [rows]
};

struct Shared {
  Candidates::Storage candidates;
};

__device__ RowCut cut_of(Candidates& candidates, Filters filters) {
  const float top = candidates.top;
  if (top < LEAST_VALUE) return {LEAST_VALUE, LEAST_VALUE, 1.0f, -1};
  if (candidates.temperature.is_greedy()) return {top, top, 1.0f, candidates.top_token()};
  const float nucleus = filters.apply_all_but_top_p(candidates);
  if (nucleus < infinity()) candidates.raise_floor(candidates.nucleus_cut(nucleus));
  return {candidates.floor, top, candidates.mass(), -1};
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    find_cut(const __grid_constant__ Params p) {
  const int row = blockIdx.x;
  release_next_kernel();
  wait_for_prior_kernel();

  const Filters filters = p.filters[row];
  Candidates candidates(p.distributions, p.summaries, row, shared_memory<Shared>().candidates);
  const RowCut cut = cut_of(candidates, filters);
  if (threadIdx.x == 0) store_word(p.cuts + row, cut);
}
