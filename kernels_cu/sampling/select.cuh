// Finds the k-th largest of a block's values without sorting them: a radix selection.
#pragma once

#include "common/float_key.cuh"
#include "common/scan.cuh"
#include "sampling/team.cuh"

// The least float above `value`. Denormals compare as zero, so it passes over them.
__device__ inline float next_above(float value) {
  return value == 0.0f ? 0x1p-126f : from_key(to_key(value) + 1);
}

struct Cut {
  uint32_t key;
  int ties;  // with this many of the values that have the key, those above it make k

  __device__ float value() const { return from_key(key); }
};

// Lives in shared memory. All THREADS threads call its functions together.
template <typename Element>
class Selector {
 public:
  // A cut that exactly the k largest values, and any that tie with the last, are at or above.
  // Values are floats that Element can hold, none above `top`. Those below `floor` do not count,
  // and if fewer than k do, the cut is `floor`.
  //
  // `for_each(least, most, visit)` calls `visit(key, times that it counts)` in one thread of the
  // team for each value from `least` to `most`, and for any others it likes. Each round counts the
  // values in BINS equal ranges of keys, and narrows to the range that holds the k-th.
  template <typename ForEach, typename Team = OneBlock>
  __device__ Cut cut(int k, float floor, float top, ForEach for_each, Team team = {}) {
    uint32_t low = to_key(floor), span = to_key(top) - low;
    for (;;) {
      const int shift = max(__clz(BINS - 1) - __clz(span), 0);
      clear();
      for_each(from_key(low), from_key(low + span), [&](uint32_t key, int times) {
        const uint32_t distance = key - low;
        if (distance <= span) atomicAdd(counter(BINS - 1 - (distance >> shift)), times);
      });
      team.add_up(counts[threadIdx.x]);
      const Bin bin = find_bin(k);
      const uint32_t skipped = uint32_t(BINS - 1 - bin.index) << shift;
      low += skipped;
      span = min(span - skipped, (1u << shift) - 1);
      k -= bin.count_before;
      if (bin.count <= k || shift <= UNUSED_BITS) return {low, k};
    }
  }

 private:
  static constexpr int THREAD_BINS = 4;
  static constexpr int BINS = THREADS * THREAD_BINS;
  static_assert((BINS & (BINS - 1)) == 0);
  // A range of keys this many bits wide holds one value of Element at most.
  static constexpr int UNUSED_BITS = is_same<Element, bfloat16>  ? 16
                                     : is_same<Element, float16> ? 13
                                                                 : 0;

  struct Bin {
    int index;
    int count;
    int count_before;
  };

  struct alignas(16) ThreadCounts {
    int bins[THREAD_BINS];

    __device__ void operator+=(const ThreadCounts other) {
#pragma unroll
      for (int i = 0; i < THREAD_BINS; ++i) bins[i] += other.bins[i];
    }
  };

  __device__ int* counter(uint32_t bin) { return reinterpret_cast<int*>(counts) + bin; }

  __device__ void clear() {
    counts[threadIdx.x] = {};
    __syncthreads();
  }

  // The bin in which the running count reaches k, or else the last.
  __device__ Bin find_bin(int k) {
    __syncthreads();
    const int* bins = counts[threadIdx.x].bins;
    int own = 0;
#pragma unroll
    for (int i = 0; i < THREAD_BINS; ++i) own += bins[i];
    int before = scan_block<THREADS>(own, warp_counts) - own;
    if (before < k && (before + own >= k || threadIdx.x == THREADS - 1)) {
      int i = 0;
      while (i < THREAD_BINS - 1 && before + bins[i] < k) before += bins[i++];
      found = {int(threadIdx.x) * THREAD_BINS + i, bins[i], before};
    }
    __syncthreads();
    return found;
  }

  ThreadCounts counts[THREADS];  // the largest values come first
  int warp_counts[THREADS / WARP_SIZE];
  Bin found;
};
