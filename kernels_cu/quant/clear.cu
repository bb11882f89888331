// Sets a dense array to zero bits, a thread to a word. Constants: Word.

#include "common/ptx/memory.cuh"
#include "common/ptx/sync.cuh"

struct Params {
  Word* words;
  int64_t count;
};

extern "C" __global__ void __launch_bounds__(THREADS) clear(const __grid_constant__ Params p) {
  const int64_t index = int64_t(blockIdx.x) * THREADS + threadIdx.x;
  release_next_kernel();
  wait_for_prior_kernel();
  if (index < p.count) store_word(p.words + index, Word{});
}
