// The tokens of one row that are still in the running: those whose value is at least a floor.
//
// One block holds the row's chunk summaries, each thread THREAD_CHUNKS of them. A chunk whose top
// is under the floor is never read again, and that is most chunks once a filter has cut.
//
// Constants: THREAD_CHUNKS, and those of distribution.cuh.
#pragma once

#include "common/reduce.cuh"
#include "sampling/best.cuh"
#include "sampling/distribution.cuh"
#include "sampling/select.cuh"

constexpr int WARPS = THREADS / WARP_SIZE;
constexpr int MAX_CHUNKS = THREADS * THREAD_CHUNKS;

// All threads of the block call each function together, and get the same result.
class Candidates {
 public:
  struct Storage {
    ChunkSummary summaries[THREAD_CHUNKS][THREADS];  // masses relative to the row's top
    Selector<T> selector;
    uint64_t warp_bests[WARPS];
    float warp_masses[WARPS];
  };

  const TokenRow row;
  const Temperature temperature;
  float floor = LEAST_VALUE;
  float top;      // the row's largest value
  int top_chunk;  // the first that holds it

  __device__ Candidates(const Distributions& distributions, const ChunkSummary* summaries,
                        int result, Storage& storage)
      : row(distributions.row(result)),
        temperature{distributions.temperature[result]},
        storage(storage) {
    summaries += int64_t(result) * distributions.num_chunks();
    Best best;
    for_own_chunks([&](int chunk, ChunkSummary& summary) {
      summary = {impossible(), 0.0f};
      if (chunk * CHUNK < row.size) summary = load_word<ChunkSummary>(summaries + chunk);
      best.offer(summary.top, chunk);
    });
    best = best_of_block(best);
    top = best.value();
    top_chunk = best.index();
    for_own_chunks([&](int, ChunkSummary& summary) {
      if (summary.mass > 0.0f) summary.mass *= temperature.weight(summary.top, top);
    });
  }

  // The mass of the chunks that reach `least`. At the floor that is the candidates' mass; above
  // it, a bound on the mass of the tokens from `least` up that costs no read of the row.
  __device__ float mass_of_chunks_reaching(float least) {
    float mass = 0.0f;
    for_own_chunks([&](int, ChunkSummary& summary) {
      if (summary.top >= least) mass += summary.mass;
    });
    mass = reduce_row<THREADS>(mass, Sum{}, storage.warp_masses);
    __syncthreads();
    return mass;
  }

  __device__ float mass() { return mass_of_chunks_reaching(floor); }

  // Drops the tokens below `least`, which is at most the top.
  __device__ void raise_floor(float least) {
    if (!(least > floor)) return;
    floor = least;
    read_chunks_reaching(floor, [&](const LaneValues& values, ChunkSummary* own_summary) {
      const auto stays = [&](float value) { return value >= floor; };
      const float mass = reduce_lanes(temperature.mass(values, top, stays), Sum{});
      if (own_summary) own_summary->mass = mass;
    });
  }

  // The floor that leaves the k most likely candidates, and ties with the last.
  __device__ float top_k_cut(int k) {
    // At least k tokens reach the k-th largest of the chunks' tops, and only about k chunks do.
    const Cut bound = storage.selector.cut(k, floor, top, [&](float, float, auto visit) {
      for_own_chunks([&](int, ChunkSummary& summary) { visit(to_key(summary.top), 1); });
    });
    return cut_among_tokens(k, bound.value(), [](float) { return 1; });
  }

  // The floor that leaves the candidates than which less than `nucleus` of mass is more likely.
  __device__ float nucleus_cut(float nucleus) {
    const float total = mass();
    if (!(nucleus < total)) return floor;
    // The tokens under this weight have at most half of the mass that is to go.
    const float bound = temperature.value_of(0.5f * (total - nucleus) / row.size, top);
    // Sums of integers do not depend on the order of the atomics.
    const float units = 0x1p30f / total;
    return cut_among_tokens(
        max(int(ceilf(nucleus * units)), 1), fmaxf(floor, fminf(bound, top)),
        [&](float value) { return __float2int_rn(temperature.weight(value, top) * units); });
  }

  // The first of the most likely tokens.
  __device__ int top_token() {
    return best_token(top_chunk, [](int, float value) { return value; });
  }

  // The chunk of candidates with the highest `score(chunk, its mass)`.
  template <typename Score>
  __device__ int best_chunk(Score score) {
    Best best;
    for_own_chunks([&](int chunk, ChunkSummary& summary) {
      if (summary.top >= floor) best.offer(score(chunk, summary.mass), chunk);
    });
    return best_of_block(best).index();
  }

  // The candidate in a chunk with the highest `score(token, its value)`.
  template <typename Score>
  __device__ int best_token(int chunk, Score score) {
    Best best;
    for (int token = chunk * CHUNK + threadIdx.x; token < (chunk + 1) * CHUNK; token += THREADS) {
      const float value = row[token];
      if (value >= floor) best.offer(score(token, value), token);
    }
    return best_of_block(best).index();
  }

 private:
  static constexpr int CHUNKS_IN_FLIGHT = VECTOR * sizeof(T) == 16 ? 4 : 2;

  Storage& storage;

  // Adjacent chunks go to different warps, since likely tokens often have adjacent ids.
  static __device__ int chunk_at(int slot, int lane) {
    return slot * THREADS + lane * WARPS + threadIdx.x / WARP_SIZE;
  }

  template <typename Visit>
  __device__ void for_own_chunks(Visit visit) {
#pragma unroll 1
    for (int slot = 0; slot < THREAD_CHUNKS; ++slot) {
      visit(chunk_at(slot, threadIdx.x % WARP_SIZE), storage.summaries[slot][threadIdx.x]);
    }
  }

  // Each warp reads those of its lanes' chunks whose top reaches `least`. The lane that holds a
  // chunk's summary gets that with its values, and the others get null. Chunks past the end of the
  // row fill up the last round.
  template <typename Visit>
  __device__ void read_chunks_reaching(float least, Visit visit) {
#pragma unroll 1
    for (int slot = 0; slot < THREAD_CHUNKS; ++slot) {
      ChunkSummary& summary = storage.summaries[slot][threadIdx.x];
      uint32_t waiting = __ballot_sync(FULL_WARP, summary.top >= least);
      while (waiting) {
        int lanes[CHUNKS_IN_FLIGHT];
        LoadedChunk chunks[CHUNKS_IN_FLIGHT];
#pragma unroll
        for (int c = 0; c < CHUNKS_IN_FLIGHT; ++c) {
          lanes[c] = WARP_SIZE - 1 - __clz(waiting);  // -1 once none is left
          waiting &= ~(1u << (lanes[c] & (WARP_SIZE - 1)));
          chunks[c] = row.load_chunk(lanes[c] < 0 ? MAX_CHUNKS : chunk_at(slot, lanes[c]));
        }
#pragma unroll
        for (int c = 0; c < CHUNKS_IN_FLIGHT; ++c) {
          visit(chunks[c].values(), lanes[c] == threadIdx.x % WARP_SIZE ? &summary : nullptr);
        }
      }
    }
  }

  template <typename Count>
  __device__ float cut_among_tokens(int k, float bound, Count count_of) {
    const Cut cut = storage.selector.cut(k, bound, top, [&](float least, float most, auto visit) {
      read_chunks_reaching(least, [&](const LaneValues& values, ChunkSummary*) {
#pragma unroll
        for (int i = 0; i < LANE_TOKENS; ++i) {
          const float value = fminf(values[i], GREATEST_VALUE);
          if (values[i] >= least && value <= most) visit(to_key(value), count_of(value));
        }
      });
    });
    return cut.value();
  }

  __device__ Best best_of_block(Best best) {
    best.bits = reduce_row<THREADS>(best.bits, Max{}, storage.warp_bests);
    __syncthreads();
    return best;
  }
};
