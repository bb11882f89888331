// Picks each token's top_k experts and their weights, from the router's logits.
//
//   score    softmax, sigmoid or sqrt(softplus) of the logit, or the logit itself
//   merit    score + bias, by which groups and then experts are ranked; ties go to the lower index
//   weight   scale * score, over the sum of the picked scores if renormalized
//
// A warp takes a token, and a lane every 32nd expert. Latency bounds the speed.
//
// Constants: T, Bias, Index (of the replicas), SLOTS (experts per lane), SCORING, PICKS_ARE_GIVEN,
// Pick (their type), SHARED_EXPERTS (how many every token gets besides).

#include "common/arrays.cuh"
#include "common/divisor.cuh"
#include "common/float_key.cuh"
#include "common/ptx/sync.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"
#include "common/warp.cuh"

constexpr int WARPS = THREADS / WARP_SIZE;
constexpr float LARGEST_FLOAT = 0x1.fffffep127f;

struct Params {
  Rows<const T> logits;
  Rows<const Bias> bias;       // or null
  Rows<const Index> replicas;  // [expert, max_replicas], or null
  Integers valid_tokens;
  Rows<float> weights;
  Rows<int> expert_ids;
  int* loads;  // or null
  int tokens;
  int experts;
  int top_k;
  int max_replicas;
  int num_groups;
  int top_groups;
  IndexDivisor group_size;
  bool sums_top_two;
  bool renormalize;
  float scale;
  Rows<const Pick> picks;  // [token, top_k], only if PICKS_ARE_GIVEN
  int first_shared_id;
  Floats shared_weight;
};

struct WarpMemory {
  float scores[SLOTS * WARP_SIZE];
  float merits[SLOTS * WARP_SIZE];
  int16_t picks[SLOTS * WARP_SIZE];
};

struct Shared {
  WarpMemory warps[WARPS];
};

__device__ inline int own_expert(int slot) { return slot * WARP_SIZE + lane_index(); }

// Orders as the merits do, with NaN as -infinity. It is never 0, which marks one struck out.
__device__ inline uint32_t key_of(float merit) { return to_key(fmaxf(merit, -infinity())); }

// A logit of NaN scores 0.
__device__ void to_scores(const float (&logits)[SLOTS], float (&scores)[SLOTS]) {
  float top = -LARGEST_FLOAT, total = 0.0f;
  if constexpr (SCORING == Scoring::softmax) {
#pragma unroll
    for (const float logit : logits) top = fmaxf(top, logit);
    top = reduce_lanes(top, Max());
  }
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    float score = logits[slot];
    if constexpr (SCORING == Scoring::softmax) score = score == top ? 1.0f : expf(score - top);
    if constexpr (SCORING == Scoring::sigmoid) score = 1.0f / (1.0f + expf(-score));
    if constexpr (SCORING == Scoring::sqrt_softplus) {
      score = sqrtf((score < 0.0f ? 0.0f : score) + log1pf(expf(-fabsf(score))));
    }
    total += scores[slot] = isnan(score) ? 0.0f : score;
  }
  if constexpr (SCORING == Scoring::softmax) {
    total = fmaxf(reduce_lanes(total, Sum()), 1.0f);
#pragma unroll
    for (float& score : scores) score /= total;
  }
}

// A bit for each group that is kept. Each lane rates one group.
__device__ uint32_t best_groups(const Params& p, const WarpMemory& memory) {
  const int size = p.group_size.value, group = lane_index();
  float first = -infinity(), second = -infinity();
  // Each lane starts at another place in its group, and so in another bank.
  for (int i = 0, at = p.group_size.remainder(group); i < size && group < p.num_groups; ++i) {
    const float merit = memory.merits[group * size + at];
    second = fmaxf(second, fminf(first, merit));
    first = fmaxf(first, merit);
    at = at + 1 == size ? 0 : at + 1;
  }
  const uint32_t key = key_of(p.sums_top_two ? first + second : first);
  int rank = 0;
  for (int other = 0; other < p.num_groups; ++other) {
    const uint32_t other_key = __shfl_sync(FULL_WARP, key, other);
    rank += other_key > key || (other_key == key && other < group);
  }
  return __ballot_sync(FULL_WARP, rank < p.top_groups);
}

// Leaves the scores in `memory`, and gives the keys by which experts are picked.
__device__ void rate_experts(const Params& p, int token, WarpMemory& memory,
                             uint32_t (&keys)[SLOTS]) {
  float logits[SLOTS], biases[SLOTS], scores[SLOTS];
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    const int expert = own_expert(slot);
    const bool exists = expert < p.experts;
    logits[slot] = exists ? to_float(load<1>(p.logits.row(token) + expert)[0]) : -infinity();
    biases[slot] = exists && p.bias ? to_float(load<1>(p.bias.row(0) + expert)[0]) : 0.0f;
  }
  to_scores(logits, scores);
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    const int expert = own_expert(slot);
    const float merit =
        isnan(logits[slot] + biases[slot]) ? -infinity() : scores[slot] + biases[slot];
    memory.scores[expert] = scores[slot];
    memory.merits[expert] = merit;
    // Without a bias the logits have the scores' order, and still differ where those saturate.
    keys[slot] = expert < p.experts ? key_of(p.bias ? merit : logits[slot]) : 0;
  }
  __syncwarp();
  if (p.top_groups == p.num_groups) return;
  const uint32_t kept = best_groups(p, memory);
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    const int group = p.group_size.quotient(min(own_expert(slot), p.experts - 1));
    if ((kept >> group & 1) == 0) keys[slot] = 0;
  }
}

// Gives the best expert that is left, and strikes it out.
__device__ int pick_expert(uint32_t (&keys)[SLOTS]) {
  uint32_t best = 0;
  int best_slot = 0;
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    if (keys[slot] > best) best_slot = slot;
    best = max(best, keys[slot]);
  }
  const bool has_best = best == __reduce_max_sync(FULL_WARP, best);
  const int expert =
      ~__reduce_max_sync(FULL_WARP, has_best ? ~uint32_t(own_expert(best_slot)) : 0u);
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    if (own_expert(slot) == expert) keys[slot] = 0;
  }
  return expert;
}

// Or -1, if that is no expert.
__device__ int given_expert(const Params& p, int token, int j) {
  const uint64_t expert = int64_t(load_word<Pick>(p.picks.row(token) + j));
  return expert < p.experts ? int(expert) : -1;
}

// Tokens take an expert's replicas in turn.
__device__ int pick_replica(const Params& p, int token, int expert) {
  const Index* replicas = p.replicas.row(expert);
  int count = 0;
  while (count < p.max_replicas && load_word<Index>(replicas + count) >= 0) ++count;
  return count == 0 ? -1 : load_word<Index>(replicas + token % count);
}

__device__ void write_choice(const Params& p, int token, int j, int id, float weight) {
  store_word(p.expert_ids.row(token) + j, id);
  store_word(p.weights.row(token) + j, weight);
}

extern "C" __global__ void __launch_bounds__(THREADS) moe_route(const __grid_constant__ Params p) {
  WarpMemory& memory = shared_memory<Shared>().warps[threadIdx.x / WARP_SIZE];
  const int token = blockIdx.x * WARPS + threadIdx.x / WARP_SIZE;
  release_next_kernel();
  wait_for_prior_kernel();
  if (token >= p.tokens) return;
  if (token >= p.valid_tokens[0]) {
    for (int j = lane_index(); j < p.top_k + SHARED_EXPERTS; j += WARP_SIZE) {
      write_choice(p, token, j, -1, 0.0f);
    }
    return;
  }

  uint32_t keys[SLOTS];
  rate_experts(p, token, memory, keys);
  float total = 0.0f;
  for (int j = 0; j < p.top_k; ++j) {
    const int expert = PICKS_ARE_GIVEN ? given_expert(p, token, j) : pick_expert(keys);
    if (!PICKS_ARE_GIVEN || expert >= 0) total += memory.scores[expert];
    if (j % WARP_SIZE == lane_index()) memory.picks[j] = expert;
  }
  const float divisor = p.renormalize && total != 0.0f ? total : 1.0f;
  for (int j = lane_index(); j < p.top_k; j += WARP_SIZE) {
    const int expert = memory.picks[j];
    if (PICKS_ARE_GIVEN && expert < 0) {
      write_choice(p, token, j, -1, 0.0f);
      continue;
    }
    if (p.loads) atomicAdd(p.loads + expert, 1);
    write_choice(p, token, j, p.replicas ? pick_replica(p, token, expert) : expert,
                 memory.scores[expert] / divisor * p.scale);
  }
  if (const int j = lane_index(); j < SHARED_EXPERTS) {
    write_choice(p, token, p.top_k + j, p.first_shared_id + j, p.shared_weight[token]);
  }
}
