// Finds the path that the target accepts in each draft tree. One block takes a request; latency
// bounds it, so first every node chooses among its children at once, and then one thread descends.
//
// Constants: T (the element type of probabilities), MAX_NODES.

#include "common/ptx/convert.cuh"
#include "common/ptx/sync.cuh"
#include "common/table.cuh"
#include "speculative/coins.cuh"
#include "speculative/stop.cuh"

struct Params {
  Table drafts;  // [batch, nodes], like the next three
  Table first_child;
  Table next_sibling;
  Table target_tokens;
  Rows<const T> target_probs;  // [batch, nodes, vocabulary], in place of target_tokens
  Coins coins;
  Rows<int32_t> tokens;  // [batch, max_depth + 1], like path
  Rows<int32_t> path;
  int32_t* num_accepted;
  Rows<int32_t> stops;
  float threshold_single;
  float threshold_sum;
  int nodes;
  int max_depth;
  int vocabulary;
};

struct Shared {
  int choices[MAX_NODES];
};

// The first child for which `stops(its token)`, or -1. Links that go round in a circle end too.
template <typename Stops>
__device__ int find_child(const Params& p, int request, int node, Stops stops) {
  int child = p.first_child.index_below(p.nodes, request, node);
  for (int seen = 0; child >= 0 && seen < p.nodes; ++seen) {
    const int token = p.drafts.index_below(p.vocabulary, request, child);
    if (token >= 0 && stops(token)) return child;
    child = p.next_sibling.index_below(p.nodes, request, child);
  }
  return -1;
}

__device__ int choose_child(const Params& p, int request, int node) {
  if (p.target_tokens) {
    const int64_t wanted = p.target_tokens(request, node);
    return find_child(p, request, node, [&](int token) { return token == wanted; });
  }
  const float needed = p.coins.at(request, node) * p.threshold_sum;
  float sum = 0.0f;
  return find_child(p, request, node, [&](int token) {
    const T stored = load_word<T>(p.target_probs.row(request, node) + token);
    const float prob = fmaxf(to_float(stored), 0.0f);
    sum += prob;
    return sum > needed || prob >= p.threshold_single;
  });
}

__device__ void leave_stop(const Params& p, int request, int node, bool rejects_children) {
  int32_t* stop = p.stops.row(request);
  int count = 0;
  if (rejects_children) {
    find_child(p, request, node, [&](int token) {
      store_word(stop + STOP_WORDS + count++, token);
      return false;
    });
  }
  store_word(stop, Stop{node, count});
}

__device__ void descend(const Params& p, int request, const int* choices) {
  int32_t *tokens = p.tokens.row(request), *path = p.path.row(request);
  int node = 0, depth = 0;
  store_word(path, node);
  while (depth < p.max_depth && choices[node] >= 0) {
    node = choices[node];
    store_word(tokens + depth, int32_t(p.drafts(request, node)));
    store_word(path + ++depth, node);
  }
  store_word(p.num_accepted + request, depth);
  if (p.target_tokens) {
    store_word(tokens + depth, int32_t(p.target_tokens(request, node)));
  } else {
    leave_stop(p, request, node, depth < p.max_depth);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) walk_tree(const __grid_constant__ Params p) {
  int* choices = shared_memory<Shared>().choices;
  const int request = blockIdx.x;
  release_next_kernel();
  wait_for_prior_kernel();

  for (int node = threadIdx.x; node < p.nodes; node += THREADS) {
    choices[node] = choose_child(p, request, node);
  }
  for (int i = threadIdx.x; i <= p.max_depth; i += THREADS) {
    store_word(p.tokens.row(request) + i, -1);
    store_word(p.path.row(request) + i, -1);
  }
  __syncthreads();
  if (threadIdx.x == 0) descend(p, request, choices);
}
