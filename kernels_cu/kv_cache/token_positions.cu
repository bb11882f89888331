// Each token's request, and its position there: this step's tokens are a request's last. Padding
// gets -1 for both. A thread takes a token, and latency bounds the speed.

#include "common/limits.cuh"
#include "common/offsets.cuh"
#include "common/ptx/sync.cuh"
#include "common/segments.cuh"

struct Params {
  Integers seq_lens;
  Offsets cu_seqlens_q;  // no array for one token per request
  int32_t* requests;
  int32_t* positions;
  int num_requests;
  int num_tokens;
};

struct TokenPlace {
  int request = -1;
  int position = -1;
};

__device__ TokenPlace locate(const Params& p, int64_t token) {
  int64_t request = token, end = token + 1;
  if (p.cu_seqlens_q) {
    if (p.num_requests == 0) return {};
    request = segment_of(p.cu_seqlens_q, p.num_requests, token);
    const Span tokens = p.cu_seqlens_q.span(request);
    if (!tokens.has(token)) return {};
    end = tokens.end;
  }
  const int64_t position = p.seq_lens[request] - (end - token);
  if (position < 0 || position > MAX_INT32) return {};
  return {int(request), int(position)};
}

extern "C" __global__ void __launch_bounds__(THREADS)
    token_positions(const __grid_constant__ Params p) {
  const uint32_t token = blockIdx.x * THREADS + threadIdx.x;
  release_next_kernel();
  wait_for_prior_kernel();
  if (token >= p.num_tokens) return;

  const TokenPlace place = locate(p, token);
  store_word(p.requests + token, place.request);
  store_word(p.positions + token, place.position);
}
