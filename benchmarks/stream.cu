// Reads, or with COPIES copies, whole tiles of 16-byte words: the ceiling for all that memory
// bounds.

#include "common/ptx/memory.cuh"
#include "common/ptx/sync.cuh"

constexpr uint32_t UNLIKELY_CHECKSUM = 0x9E3779B9;

struct Params {
  const uint4* source;
  uint4* result;
};

extern "C" __global__ void __launch_bounds__(THREADS) stream(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_prior_kernel();
  const int64_t first = int64_t(blockIdx.x) * THREADS * WORDS + threadIdx.x;
  uint4 words[WORDS];
#pragma unroll
  for (int i = 0; i < WORDS; ++i) words[i] = load_word<uint4>(p.source + first + i * THREADS);
  uint32_t checksum = 0;
#pragma unroll
  for (int i = 0; i < WORDS; ++i) {
    if (COPIES) store_word(p.result + first + i * THREADS, words[i]);
    checksum ^= words[i].x ^ words[i].y ^ words[i].z ^ words[i].w;
  }
  // Keeps the loads from being optimized away.
  if (!COPIES && checksum == UNLIKELY_CHECKSUM) store_word(p.result, checksum);
}
