// out = the bytes that came with the launch.
//
// Constants: T (element type).

#include "common/ptx/sync.cuh"
#include "common/vector.cuh"

struct Params {
  uint64_t words[500];
  T* out;
  int count;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    upload_small(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_prior_kernel();
  const T* values = reinterpret_cast<const T*>(p.words);
  for (int i = threadIdx.x; i < p.count; i += THREADS) store_word(p.out + i, values[i]);
}
