// summarize_chunks and sample in one, for a batch that outgrows L2. Memory bounds the speed.
//
// A cluster reads a row and leaves the summaries with its first block, which then draws alone. If
// top-p has it read the row again, it finds that in L2, while other rows keep the memory busy.
//
// Constants: CLUSTER (blocks to a row), and those of draw.cuh and summarize.cuh.

#include "common/ptx/cluster.cuh"
#include "common/ptx/sync.cuh"
#include "sampling/draw.cuh"
#include "sampling/summarize.cuh"

struct Params {
  Distributions distributions;
  Rows<int32_t> tokens;  // [results, 1]
  Seeds seeds;
  RowFilters filters;
};

struct Shared {
  ChunkSummary summaries[MAX_CHUNKS];
  CandidateStorage candidates;
};

__device__ void summarize_into_first_block(const Distributions& distributions, int result,
                                           ChunkSummary* summaries) {
  static_assert(MAX_CHUNKS % WARP_CHUNKS == 0);
  const TokenRow row = distributions.row(result);
  const Temperature temperature = {distributions.temperature[result]};
  const auto put = [&](int chunk, ChunkSummary summary) {
    store_cluster(cluster_address(summaries + chunk, 0), {summary.top, summary.mass});
  };
  constexpr int STEP = CLUSTER * WARPS * WARP_CHUNKS;
  const int warp = cluster_rank() * WARPS + threadIdx.x / WARP_SIZE;
  for (int first = warp * WARP_CHUNKS; first * CHUNK < row.size; first += STEP) {
    summarize_chunks_from(first, row, temperature, put);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    sample_sm90(const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  const int result = blockIdx.x / CLUSTER;
  cluster_arrive_relaxed();
  release_next_kernel();
  wait_for_prior_kernel();

  cluster_wait();  // until the first block has started
  summarize_into_first_block(p.distributions, result, shared.summaries);
  cluster_arrive();
  if (cluster_rank() > 0) return;

  const Filters filters = p.filters[result];
  const Random random = p.seeds.for_row(result, RandomStream::sample);
  cluster_wait();
  Candidates<> candidates(p.distributions, result, shared.summaries, shared.candidates);
  const int32_t token = choose_token(candidates, filters, random);
  if (threadIdx.x == 0) store_word(p.tokens.row(result), token);
}
