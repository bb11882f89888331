// Lists the slots of each token's top_k keys, in the order of their positions. A block to a token.
//
// A radix selection finds the cut. Then each warp takes a stretch of the keys: it counts those
// above the cut and at it, and with the earlier warps' counts it knows which to list, and where.

#include "attention_variants/index_turn.cuh"
#include "common/ptx/sync.cuh"
#include "sampling/select.cuh"

constexpr int WARPS = THREADS / WARP_SIZE;

struct Params {
  Turn turn;
  Rows<int32_t> slots;  // [token, top_k]
  int32_t* counts;
};

struct Tally {
  int above = 0;
  int tied = 0;
};

struct Shared {
  Selector<float> selector;
  Tally tallies[WARPS];
};

// Calls `visit(key, is_above, is_tied, tally of the keys before)` for each key of a warp's stretch.
template <typename Visit>
__device__ Tally walk(const float* scores, Span stretch, float cut, Tally tally, Visit visit) {
  const uint32_t lane = threadIdx.x % WARP_SIZE, earlier = (1u << lane) - 1;
#pragma unroll 4
  for (int first = stretch.begin; first < stretch.end; first += WARP_SIZE) {
    const int key = first + lane;
    const float score = load_word<float>(scores + min(key, stretch.end - 1));
    const bool is_above = key < stretch.end && score > cut;
    const bool is_tied = key < stretch.end && score == cut;
    const uint32_t above = __ballot_sync(FULL_WARP, is_above);
    const uint32_t tied = __ballot_sync(FULL_WARP, is_tied);
    visit(key, is_above, is_tied,
          Tally{tally.above + __popc(above & earlier), tally.tied + __popc(tied & earlier)});
    tally = {tally.above + __popc(above), tally.tied + __popc(tied)};
  }
  return tally;
}

// Writes the positions of the best `top_k` of `count` keys.
__device__ void list_best(int32_t* positions, const float* scores, int count, int top_k) {
  Shared& shared = shared_memory<Shared>();
  const float cut = shared.selector.cut(top_k, -infinity(), infinity(), [&](float, auto visit) {
#pragma unroll 4
    for (int key = threadIdx.x; key < count; key += THREADS) visit(load_word<float>(scores + key));
  });

  const int warp = threadIdx.x / WARP_SIZE, size = ceil_div(count, THREADS) * WARP_SIZE;
  const Span stretch = {warp * size, min((warp + 1) * size, count)};
  const Tally own = walk(scores, stretch, cut, {}, [](auto...) {});
  if (threadIdx.x % WARP_SIZE == 0) shared.tallies[warp] = own;
  __syncthreads();
  Tally start;
  int ties_kept = top_k;
  for (int i = 0; i < WARPS; ++i) {
    const Tally other = shared.tallies[i];
    ties_kept -= other.above;
    if (i < warp) start = {start.above + other.above, start.tied + other.tied};
  }
  ties_kept = max(ties_kept, 0);
  walk(scores, stretch, cut, start, [&](int key, bool is_above, bool is_tied, Tally before) {
    const int place = before.above + min(before.tied, ties_kept);
    const bool is_kept = is_above || (is_tied && before.tied < ties_kept);
    if (is_kept && place < top_k) store_word(positions + place, key);
  });
  __syncthreads();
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
      slot = at.page * turn.problem.page_size.value + at.slot;
    }
    store_word(slots + i, slot);
  }
  if (threadIdx.x == 0) store_word(params.counts + turn.token(), min(count, turn.top_k));
}
