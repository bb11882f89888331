// Lists the slots of each token's top_k keys, in the order of their positions. A block to a token.

#include "common/ptx/sync.cuh"
#include "sampling/list.cuh"
#include "sparse/index_turn.cuh"

struct Params {
  Turn turn;
  Rows<int32_t> slots;  // [token, top_k]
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

extern "C" __global__ void __launch_bounds__(THREADS)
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
  if (threadIdx.x == 0) store_word(params.counts + turn.token(), min(count, turn.top_k));
}
