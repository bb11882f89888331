// logit - log(sum(exp(logits))) for a chosen token of each row and for its top ones, given the
// row's chunk summaries. One block takes a row; latency bounds it.
//
// Constants: those of candidates.cuh.

#include "common/ptx/sync.cuh"
#include "sampling/candidates.cuh"

struct Params {
  Distributions distributions;
  const ChunkSummary* summaries;  // [rows, chunks]
  Integers tokens;
  Rows<const int32_t> top_tokens;
  float* logprobs;
  Rows<float> top_logprobs;
  int top_k;
};

struct Shared {
  CandidateStorage candidates;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    token_logprobs(const __grid_constant__ Params p) {
  const int row = blockIdx.x;
  release_next_kernel();
  wait_for_prior_kernel();

  const ChunkSummary* summaries = p.summaries + int64_t(row) * p.distributions.num_chunks();
  Candidates<> candidates(p.distributions, row, summaries, shared_memory<Shared>().candidates);
  const float log_mass = logf(candidates.mass());
  const auto logprob_of = [&](int64_t token) {
    const float value =
        uint64_t(token) < candidates.row.size ? candidates.row[token] : impossible();
    return value < LEAST_VALUE ? -infinity() : value - candidates.top - log_mass;
  };
  if (threadIdx.x == 0) store_word(p.logprobs + row, logprob_of(p.tokens[row]));
  for (int i = threadIdx.x; i < p.top_k; i += THREADS) {
    store_word(p.top_logprobs.row(row) + i,
               logprob_of(load_word<int32_t>(p.top_tokens.row(row) + i)));
  }
}
