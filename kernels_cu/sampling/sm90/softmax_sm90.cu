// Softmax with one read and one write, which bound its speed. A cluster holds a row in registers.
//
// Each warp turns its chunks into weights relative to its own top, and sends that top and its mass
// to every block of the cluster. From those each warp works out its own scale.
//
// Constants: CLUSTER (blocks to a row), and those of share.cuh.

#include "common/ptx/cluster.cuh"
#include "common/ptx/sync.cuh"
#include "common/reduce.cuh"
#include "sampling/best.cuh"
#include "sampling/share.cuh"

constexpr int ROW_WARPS = CLUSTER * THREADS / WARP_SIZE;
constexpr int MIN_BLOCKS = THREADS * WARP_CHUNKS <= 2048 ? 3 : 1;  // if an SM has room for three

struct Params {
  Distributions distributions;
  Rows<float> out;
};

struct Shared {
  ChunkSummary summaries[ROW_WARPS];  // each of all that a warp holds
};

using WarpValues = LaneValues[WARP_CHUNKS];

// Replaces each value by `weigh(token, value)`, and returns the warp's mass.
template <typename Weigh>
__device__ float weigh_all(WarpValues& values, int first_chunk, Weigh weigh) {
  float mass = 0.0f;
#pragma unroll
  for (int c = 0; c < WARP_CHUNKS; ++c) {
#pragma unroll
    for (int i = 0; i < LANE_TOKENS; ++i) {
      values[c][i] = weigh(TokenRow::token_at(first_chunk + c, i), values[c][i]);
      mass += values[c][i];
    }
  }
  return reduce_lanes(mass, Sum{});
}

// The warp's first token whose value is at least `least`, or -1.
__device__ int first_reaching(float least, const WarpValues& values, int first_chunk) {
  uint32_t first = ~0u;
#pragma unroll
  for (int c = 0; c < WARP_CHUNKS; ++c) {
#pragma unroll
    for (int i = 0; i < LANE_TOKENS; ++i) {
      const uint32_t token = TokenRow::token_at(first_chunk + c, i);
      if (values[c][i] >= least) first = min(first, token);
    }
  }
  return __reduce_min_sync(FULL_WARP, first);
}

__device__ ChunkSummary make_weights(WarpValues& values, int first_chunk, Temperature temperature) {
  float top = LEAST_VALUE;
#pragma unroll
  for (int c = 0; c < WARP_CHUNKS; ++c) top = fmaxf(top, largest(values[c]));
  top = reduce_lanes(cleaned(top), Max{});
  if (!temperature.is_greedy()) {
    return {top, weigh_all(values, first_chunk,
                           [&](int, float value) { return temperature.weight(value, top); })};
  }
  const int first = first_reaching(top, values, first_chunk);
  return {top, weigh_all(values, first_chunk, [&](int token, float) { return token == first; })};
}

// What turns this warp's weights into probabilities.
__device__ float scale_of(int own_warp, const ChunkSummary* summaries, Temperature temperature) {
  Best best;
  for (int warp = threadIdx.x % WARP_SIZE; warp < ROW_WARPS; warp += WARP_SIZE) {
    if (summaries[warp].mass > 0.0f) best.offer(summaries[warp].top, warp);
  }
  best = best.over_warp();
  if (best.bits == 0) return 0.0f;
  if (temperature.is_greedy()) return best.index() == own_warp;
  float mass = 0.0f;
  for (int warp = threadIdx.x % WARP_SIZE; warp < ROW_WARPS; warp += WARP_SIZE) {
    mass += summaries[warp].mass * temperature.weight(summaries[warp].top, best.value());
  }
  return temperature.weight(summaries[own_warp].top, best.value()) / reduce_lanes(mass, Sum{});
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    softmax_sm90(const __grid_constant__ Params p) {
  ChunkSummary* summaries = shared_memory<Shared>().summaries;
  const int result = blockIdx.x / CLUSTER, lane = threadIdx.x % WARP_SIZE;
  const int own_warp = (blockIdx.x % CLUSTER * THREADS + threadIdx.x) / WARP_SIZE;
  const int first_chunk = own_warp * WARP_CHUNKS;
  cluster_arrive_relaxed();
  release_next_kernel();
  wait_for_prior_kernel();

  const TokenRow row = p.distributions.row(result);
  const Temperature temperature = {p.distributions.temperature[result]};
  WarpValues values;
#pragma unroll
  for (int c = 0; c < WARP_CHUNKS; ++c) values[c] = row.load_chunk(first_chunk + c).values();
  const ChunkSummary own = make_weights(values, first_chunk, temperature);

  cluster_wait();  // until every block has started
  if (lane < CLUSTER) {
    store_cluster(cluster_address(&summaries[own_warp], lane), {own.top, own.mass});
  }
  cluster_sync();

  const float scale = scale_of(own_warp, summaries, temperature);
#pragma unroll
  for (int c = 0; c < WARP_CHUNKS; ++c) {
    store_chunk(p.out.row(result), row.size, first_chunk + c,
                [&](int, int i) { return values[c][i] * scale; });
  }
}
