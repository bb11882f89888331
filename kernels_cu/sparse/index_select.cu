// Lists the slots of each token's top_k keys, in the order of their positions. A block to a token.
//
// Constants: WITH_TAIL (the unfinished key of a compressed cache is listed last, and the counts are
// of tokens), MIN_BLOCKS (per SM).

#include "common/ptx/sync.cuh"
#include "sampling/list.cuh"
#include "sparse/index_turn.cuh"

struct Params {
  Turn turn;
  Rows<int32_t> slots;  // [token, top_k + WITH_TAIL]
  int32_t* counts;
};

struct Shared {
  Lister lister;
};

// Writes the positions of the best `top_k` of `count` keys. The scores are padded to whole runs.
__device__ void list_best(int32_t* positions, const float* scores, int count, int top_k) {
  const auto run_at = [&](int index) {
    Run run = load_run<RUN>(scores, index * RUN, count);
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      if (run.first + i >= count) run.values[i] = -infinity();
    }
    return run;
  };
  shared_memory<Shared>().lister.list(positions, top_k, -infinity(), ceil_div(count, RUN), run_at);
}

// By one thread, after the block has listed so many keys.
__device__ void list_tail(const Params& params, const Request& request, int listed) {
  const Turn& turn = params.turn;
  const Problem& p = turn.problem;
  const int own = p.tokens ? turn.token() : 0;
  const int tokens = request.tokens.has(own) ? max(request.position(own) + 1, 0) : 0;
  const int key = tokens / KEY_TOKENS, rest = tokens % KEY_TOKENS;
  const bool exists = rest > 0 && p.page_size.quotient(key) < p.storage.span(request.index).size();
  int32_t* slots = params.slots.row(turn.token());
  store_word(slots + turn.top_k, -1);
  if (exists) store_word(slots + listed, turn.slot(request, key));
  store_word(params.counts + turn.token(), listed * KEY_TOKENS + (exists ? rest : 0));
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    index_select(const __grid_constant__ Params params) {
  const Turn& turn = params.turn;
  release_next_kernel();
  wait_for_prior_kernel();

  const auto [request, count] = turn.candidates();
  int32_t* slots = params.slots.row(turn.token());
  const bool keeps_all = count <= turn.top_k;
  if (!keeps_all) list_best(slots, turn.scores.row(blockIdx.x), count, turn.top_k);
  for (int i = threadIdx.x; i < turn.top_k; i += THREADS) {
    int slot = -1;
    if (i < count) {
      const KeyPlace at = turn.place(request, keeps_all ? i : load_word<int32_t>(slots + i));
      if (at.exists()) slot = at.page * turn.problem.page_size.value + at.slot;
    }
    store_word(slots + i, slot);
  }
  if constexpr (WITH_TAIL) {
    __syncthreads();
    if (threadIdx.x == 0) list_tail(params, request, min(count, turn.top_k));
  } else if (threadIdx.x == 0) {
    store_word(params.counts + turn.token(), min(count, turn.top_k));
  }
}
