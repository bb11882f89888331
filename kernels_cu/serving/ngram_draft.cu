// Drafts what followed the longest, and then the earliest, earlier occurrence of a request's last
// tokens. A block takes a request. Its threads look for the last token, and go back from where they
// find it. One read of the history bounds the speed.
//
// Constants: LOADS (in flight per thread).

#include "common/limits.cuh"
#include "common/ptx/sync.cuh"
#include "common/reduce.cuh"
#include "serving/batch.cuh"

struct Params {
  Batch batch;
  int min_ngram;
  int max_ngram;
};

struct Shared {
  int64_t per_warp[THREADS / WARP_SIZE];
};

// The best match that this thread finds: its size, above how far before the last token it ends.
__device__ int64_t best_match(const int* history, int last, int max_ngram) {
  const int wanted = get(history, last);
  int64_t best = 0;
  for (int first = threadIdx.x; first < last; first += LOADS * THREADS) {
    int tokens[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) tokens[i] = get(history, min(first + i * THREADS, last));
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const int end = first + i * THREADS;
      if (end >= last || tokens[i] != wanted) continue;
      const int longest = min(max_ngram, end + 1);
      int size = 1;
      while (size < longest && get(history, end - size) == get(history, last - size)) ++size;
      best = max(best, int64_t(size) << 32 | (last - end));
    }
  }
  return best;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    ngram_draft(const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  release_next_kernel();
  wait_for_prior_kernel();

  const int slot = blockIdx.x;
  const Request request = p.batch.request(slot);
  const int* const history = p.batch.tokens_of(slot);
  const bool decodes = request.draft_limit > 0 && request.cached_len == request.length - 1;
  int64_t best = decodes ? best_match(history, request.length - 1, p.max_ngram) : 0;
  best = reduce_row<THREADS>(best, Max(), shared.per_warp);

  const int count = best >> 32 >= p.min_ngram ? request.draft_limit : 0;
  const int period = int(best & MAX_INT32);
  for (int i = threadIdx.x; i < p.batch.max_drafts; i += THREADS) {
    const int token = i < count ? get(history, request.length - period + i % period) : NONE;
    put(p.batch.drafts_of(slot), i, token);
  }
  if (threadIdx.x == 0) put(p.batch.num_drafts, slot, count);
}
