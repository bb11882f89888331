// A field of Params: each request's chain of draft tokens, and the accepted start of it.
// One warp takes a request.
#pragma once

#include "common/reduce.cuh"
#include "common/table.cuh"

struct Chains {
  Table drafts;  // [batch, capacity]
  Integers num_drafts;
  Rows<int32_t> tokens;  // [batch, capacity + 1]
  int32_t* num_accepted;
  int capacity;

  // The first place below `end` that `fails`, or else `end`. The lanes test all of them.
  template <typename Fails>
  static __device__ int first_failure(int end, Fails fails) {
    uint32_t behind = 0;  // counted from the end, so that the first is the largest
    for (int i = threadIdx.x; i < end; i += WARP_SIZE) {
      if (fails(i)) behind = max(behind, uint32_t(end - i));
    }
    return end - __reduce_max_sync(FULL_WARP, behind);
  }

  // A token outside the vocabulary ends the chain.
  __device__ int length(int request, int vocabulary) const {
    const int given = max(min(num_drafts[request], int64_t(capacity)), int64_t(0));
    return first_failure(given,
                         [&](int i) { return drafts.index_below(vocabulary, request, i) < 0; });
  }

  __device__ void accept(int request, int count, int32_t final_token) const {
    for (int i = threadIdx.x; i <= capacity; i += WARP_SIZE) {
      const int32_t token = i < count ? drafts(request, i) : i == count ? final_token : -1;
      store_word(tokens.row(request) + i, token);
    }
    if (threadIdx.x == 0) store_word(num_accepted + request, count);
  }
};
