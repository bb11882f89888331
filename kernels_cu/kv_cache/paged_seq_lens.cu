// A request's keys: its full pages and what its last page holds. A thread takes a request, and
// latency bounds the speed.

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"

struct Params {
  Integers page_indptr;
  Integers last_page_len;
  int32_t* seq_lens;
  int num_requests;
  int page_size;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    paged_seq_lens(const __grid_constant__ Params p) {
  const uint32_t request = blockIdx.x * THREADS + threadIdx.x;
  release_next_kernel();
  wait_for_prior_kernel();
  if (request >= p.num_requests) return;

  const int64_t pages = p.page_indptr[request + 1] - p.page_indptr[request];
  const int32_t keys = pages > 0 ? (pages - 1) * p.page_size + p.last_page_len[request] : 0;
  store_word(p.seq_lens + request, keys);
}
