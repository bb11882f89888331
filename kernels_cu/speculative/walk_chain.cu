// Rejection sampling: accepts each draft with probability min(1, target / draft), up to the first
// that fails. One warp takes a request, and a lane a draft; latency bounds it.
//
// Constants: T (element type).

#include "common/ptx/convert.cuh"
#include "common/ptx/sync.cuh"
#include "speculative/chain.cuh"
#include "speculative/coins.cuh"
#include "speculative/stop.cuh"

struct Params {
  Chains chains;
  Rows<const T> target;  // [batch, drafts + 1, vocabulary]
  Rows<const T> draft;   // [batch, drafts, vocabulary]
  Coins coins;
  Rows<int32_t> stops;
  int32_t* num_passed;
  int vocabulary;
};

extern "C" __global__ void __launch_bounds__(THREADS) walk_chain(const __grid_constant__ Params p) {
  const int request = blockIdx.x;
  release_next_kernel();
  wait_for_prior_kernel();

  const int length = p.chains.length(request, p.vocabulary);
  int passed = 0;
  const int accepted = Chains::first_failure(length, [&](int i) {
    const int token = p.chains.drafts(request, i);
    const float target = to_float(load_word<T>(p.target.row(request, i) + token));
    const float draft = p.draft ? to_float(load_word<T>(p.draft.row(request, i) + token)) : 1.0f;
    const bool passes = target > 0.0f && p.coins.at(request, i) * draft < target;
    passed += passes;
    return !passes;
  });
  passed = reduce_lanes(passed, Sum{});
  p.chains.accept(request, accepted, -1);
  if (threadIdx.x > 0) return;

  int32_t* stop = p.stops.row(request);
  store_word(stop, Stop{accepted, accepted < length});
  if (accepted < length) store_word(stop + STOP_WORDS, int32_t(p.chains.drafts(request, accepted)));
  if (p.num_passed) store_word(p.num_passed + request, passed);
}
