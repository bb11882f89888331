// Lists exactly the k largest of a block's values, in their order. Of ties, the earliest.
//
// A radix selection finds the cut. Then a running count of the values above it and at it tells each
// thread which of its own to list, and where.
#pragma once

#include "sampling/run.cuh"
#include "sampling/select.cuh"

// Lives in shared memory. All THREADS threads call `list` together.
class Lister {
 public:
  // Writes k indices, and ends with a barrier. `run_at(0)` to `run_at(num_runs - 1)` must hold at
  // least k values from `floor` up. Returns a floor under what it listed.
  template <typename RunAt>
  __device__ float list(int32_t* indices, int k, float floor, int num_runs, RunAt run_at) {
    const auto keys_of = [&](int sweep) {  // without a branch, so that sweeps load together
      const int index = sweep * THREADS + threadIdx.x;
      return Keys::of(run_at(min(index, num_runs - 1)), index < num_runs);
    };
    Keys held[HELD_SWEEPS];
#pragma unroll
    for (int sweep = 0; sweep < HELD_SWEEPS; ++sweep) held[sweep] = keys_of(sweep);
    const auto for_each_sweep = [&](auto visit) {
#pragma unroll
      for (int sweep = 0; sweep < HELD_SWEEPS; ++sweep) {
        if (sweep * THREADS < num_runs) visit(held[sweep]);
      }
      for (int sweep = HELD_SWEEPS; sweep * THREADS < num_runs; ++sweep) visit(keys_of(sweep));
    };

    const Cut cut = selector.cut(k, floor, infinity(), [&](float, float, auto visit) {
      for_each_sweep([&](const Keys& run) {
#pragma unroll
        for (int i = 0; i < RUN; ++i) visit(run.keys[i], 1);
      });
    });
    Tally seen;
    for_each_sweep([&](const Keys& run) { seen = list_sweep(indices, run, cut, seen); });
    return cut.value();
  }

 private:
  static constexpr int HELD_SWEEPS = 2;  // stay in registers; a sweep is a run for each thread
  static constexpr int TIED = 1 << 16;   // one scan counts both kinds: this for a tie, 1 for above
  static_assert(2 * THREADS * RUN <= TIED);

  struct Keys {
    int first;
    uint32_t keys[RUN];  // 0 is below that of any value

    static __device__ Keys of(const Run& run, bool counts) {
      Keys result = {run.first};
#pragma unroll
      for (int i = 0; i < RUN; ++i) result.keys[i] = counts ? to_key(run.values[i]) : 0;
      return result;
    }
  };

  struct Tally {
    int above = 0;
    int tied = 0;

    __device__ Tally plus(uint32_t count) const {
      return {above + int(count % TIED), tied + int(count / TIED)};
    }
  };

  // `seen` is the tally of the earlier sweeps. Returns it with this one's.
  __device__ Tally list_sweep(int32_t* indices, const Keys& run, Cut cut, Tally seen) {
    uint32_t above = 0, reaching = 0;  // a bit for each value
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      if (run.keys[i] > cut.key) above |= 1 << i;
      if (run.keys[i] >= cut.key) reaching |= 1 << i;
    }
    const int own = __popc(above) + __popc(reaching ^ above) * TIED;
    const int through_own = scan_block<THREADS>(own, warp_counts);
    if (threadIdx.x == THREADS - 1) sweep_count = through_own;

    Tally before = seen.plus(through_own - own);
    int place = before.above + min(before.tied, cut.ties);
    for (; reaching; reaching &= reaching - 1) {
      const int i = __ffs(reaching) - 1;
      const bool is_tie = !(above >> i & 1);
      if (!is_tie || before.tied < cut.ties) store_word(indices + place++, run.first + i);
      before.tied += is_tie;
    }
    __syncthreads();
    return seen.plus(sweep_count);
  }

  Selector<float> selector;
  int warp_counts[THREADS / WARP_SIZE];
  int sweep_count;
};
