// Lets the next kernel start, and only long after that copies some words.

#include "common/ptx/sync.cuh"
#include "common/ptx/system.cuh"

constexpr uint64_t DELAY_NS = 3'000'000;

struct Params {
  const int* source;
  int* destination;
  int count;
};

extern "C" __global__ void __launch_bounds__(THREADS) copy_late(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_prior_kernel();
  for (const uint64_t start = clock_ns(); clock_ns() - start < DELAY_NS;) pause_briefly();
  for (int i = threadIdx.x; i < p.count; i += THREADS) p.destination[i] = p.source[i];
}
