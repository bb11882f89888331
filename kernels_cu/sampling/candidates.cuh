// The tokens of one row that are still in the running: those whose value is at least a floor.
//
// A block holds the row's chunk summaries, each thread THREAD_CHUNKS of them. A chunk whose top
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

struct CandidateStorage {
  ChunkSummary summaries[THREAD_CHUNKS][THREADS];  // masses relative to the row's top
  Selector<T> selector;
  uint64_t warp_bests[WARPS];
  float warp_masses[WARPS];
};

// All threads of the team call each function together, and get the same result.
template <typename Team = OneBlock>
class Candidates {
 public:
  const TokenRow row;
  const Temperature temperature;
  float floor = LEAST_VALUE;
  float top;      // the row's largest value
  int top_chunk;  // the first that holds it

  // `summaries` are those of this result.
  __device__ Candidates(const Distributions& distributions, int result,
                        const ChunkSummary* summaries, CandidateStorage& storage, Team team = {})
      : row(distributions.row(result)),
        temperature{distributions.temperature[result]},
        storage(storage),
        team(team) {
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
    const auto stays = [&](float value) { return value >= floor; };
    read_chunks_reaching(floor, [&](const Batch& batch, ChunkSummary& summary) {
      float masses[BATCH_CHUNKS];
#pragma unroll
      for (int c = 0; c < BATCH_CHUNKS; ++c) {
        masses[c] = temperature.mass(batch.chunks[c].values(), top, stays);
      }
      const float mass = sum_over_warp(masses, batch.own);
      if (batch.own >= 0) summary.mass = mass;
    });
    const bool has_read = team.takes(threadIdx.x);
    for_own_chunks([&](int, ChunkSummary& summary) { team.broadcast(summary.mass, has_read); });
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
  static constexpr int BATCH_CHUNKS = VECTOR * sizeof(T) == 16 ? 4 : 2;

  // Chunks that a warp reads together. Some past the end of the row fill up the last batch.
  struct Batch {
    LoadedChunk chunks[BATCH_CHUNKS];
    int own = -1;  // the one whose summary this lane holds, if any
  };

  CandidateStorage& storage;
  const Team team;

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

  // Each warp reads those of its lanes' chunks that fall to this block and reach `least`, and calls
  // `visit(a batch of them, this lane's summary)`.
  template <typename Visit>
  __device__ void read_chunks_reaching(float least, Visit visit) {
#pragma unroll 1
    for (int slot = 0; slot < THREAD_CHUNKS; ++slot) {
      ChunkSummary& summary = storage.summaries[slot][threadIdx.x];
      uint32_t waiting = __ballot_sync(FULL_WARP, team.takes(threadIdx.x) && summary.top >= least);
      while (waiting) {
        Batch batch;
#pragma unroll
        for (int c = 0; c < BATCH_CHUNKS; ++c) {
          const int lane = WARP_SIZE - 1 - __clz(waiting);  // -1 once none is left
          waiting &= ~(1u << (lane & (WARP_SIZE - 1)));
          batch.chunks[c] = row.load_chunk(lane < 0 ? MAX_CHUNKS : chunk_at(slot, lane));
          if (lane == threadIdx.x % WARP_SIZE) batch.own = c;
        }
        visit(batch, summary);
      }
    }
  }

  // The sum of `values[wanted]` over the warp, with the bits that reduce_lanes gives. It takes a
  // third of the shuffles: at each of the first steps, a lane hands over half of its values.
  static __device__ float sum_over_warp(float (&values)[BATCH_CHUNKS], int wanted) {
    constexpr int GROUP = WARP_SIZE / BATCH_CHUNKS;  // the lanes that are left with each value
#pragma unroll
    for (int half = BATCH_CHUNKS / 2; half > 0; half /= 2) {
      const bool is_upper = threadIdx.x & half * GROUP;
#pragma unroll
      for (int i = 0; i < half; ++i) {
        const float kept = is_upper ? values[half + i] : values[i];
        const float given = is_upper ? values[i] : values[half + i];
        values[i] = kept + __shfl_xor_sync(FULL_WARP, given, half * GROUP);
      }
    }
    return __shfl_sync(FULL_WARP, reduce_lanes<GROUP>(values[0], Sum{}), max(wanted, 0) * GROUP);
  }

  template <typename Count>
  __device__ float cut_among_tokens(int k, float bound, Count count_of) {
    const auto for_each_token = [&](float least, float most, auto visit) {
      read_chunks_reaching(least, [&](const Batch& batch, ChunkSummary&) {
#pragma unroll
        for (const LoadedChunk& chunk : batch.chunks) {
          const LaneValues values = chunk.values();
#pragma unroll
          for (int i = 0; i < LANE_TOKENS; ++i) {
            const float value = fminf(values[i], GREATEST_VALUE);
            if (values[i] >= least && value <= most) visit(to_key(value), count_of(value));
          }
        }
      });
    };
    return storage.selector.cut(k, bound, top, for_each_token, team).value();
  }

  __device__ Best best_of_block(Best best) {
    best = best.over_warp();
    if (threadIdx.x % WARP_SIZE == 0) storage.warp_bests[threadIdx.x / WARP_SIZE] = best.bits;
    __syncthreads();
    best.bits = storage.warp_bests[threadIdx.x % WARPS];
    __syncthreads();
    return best.over_warp();
  }
};
