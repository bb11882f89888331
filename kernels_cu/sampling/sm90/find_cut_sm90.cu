// find_cut.cuh with a cluster to a row, for a batch that would leave SMs idle. The cut and its mass
// have the same bits: counts are integers, and one warp still weighs each chunk.
//
// Constants: CLUSTER (blocks to a row), and those of find_cut.cuh.

#include "common/ptx/cluster.cuh"
#include "common/ptx/sync.cuh"
#include "sampling/find_cut.cuh"

// A team, as in sampling/team.cuh: the whole cluster, or else its first block alone.
struct Cluster {
  bool is_whole;

  __device__ bool takes(int job) const { return (is_whole ? job % CLUSTER : 0) == cluster_rank(); }

  template <typename Counts>
  __device__ void add_up(Counts& counts) const {
    if (!is_whole) return;
    cluster_sync();
    if (takes(threadIdx.x / WARP_SIZE)) {
      Counts sums = {};
#pragma unroll
      for (int rank = 0; rank < CLUSTER; ++rank) sums += *cluster_pointer(&counts, rank);
      store_in_all(counts, sums);
    }
    cluster_sync();
  }

  __device__ void broadcast(float& value, bool is_source) const {
    if (!is_whole) return;
    cluster_sync();
    if (is_source) store_in_all(value, value);
    cluster_sync();
  }

  template <typename Value>
  static __device__ void store_in_all(Value& place, Value value) {
#pragma unroll
    for (int rank = 0; rank < CLUSTER; ++rank) *cluster_pointer(&place, rank) = value;
  }
};

struct Shared {
  CandidateStorage candidates;
};

// Top-k leaves about k chunks to read. With few, the cluster's barriers cost more than they save.
__device__ bool reads_most_of_row(Filters filters, const Distributions& distributions) {
  if (filters.has_top_k(distributions.vocabulary)) {
    return 2 * filters.top_k > distributions.num_chunks();
  }
  return filters.top_p < 1.0f;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    find_cut_sm90(const __grid_constant__ Params p) {
  const int row = blockIdx.x / CLUSTER;
  release_next_kernel();
  wait_for_prior_kernel();

  const Filters filters = p.filters[row];
  const Cluster team = {reads_most_of_row(filters, p.distributions)};
  if (!team.is_whole && cluster_rank() > 0) return;
  write_cut(p, row, filters, shared_memory<Shared>().candidates, team);
}
