// Draws a token from each row that summarize_chunks has read. A block to a row; latency bounds it.
//
// Constants: those of draw.cuh.

#include "common/ptx/sync.cuh"
#include "sampling/draw.cuh"

struct Params {
  Distributions distributions;
  const ChunkSummary* summaries;  // [results, chunks]
  Rows<int32_t> tokens;           // [results, 1]
  Seeds seeds;
  RowFilters filters;
};

struct Shared {
  CandidateStorage candidates;
};

// Two blocks to an SM, so that a batch of 256 runs in one wave.
extern "C" __global__ void __launch_bounds__(THREADS, 2) sample(const __grid_constant__ Params p) {
  const int result = blockIdx.x;
  release_next_kernel();
  wait_for_prior_kernel();

  const Filters filters = p.filters[result];
  const Random random = p.seeds.for_row(result, RandomStream::sample);
  const ChunkSummary* summaries = p.summaries + int64_t(result) * p.distributions.num_chunks();
  Candidates<> candidates(p.distributions, result, summaries, shared_memory<Shared>().candidates);
  const int32_t token = choose_token(candidates, filters, random);
  if (threadIdx.x == 0) store_word(p.tokens.row(result), token);
}
