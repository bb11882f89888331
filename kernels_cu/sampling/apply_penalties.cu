// Penalises the tokens of each row's history, and bans others, in place.
//
// A block takes a slice of one row's vocabulary. It goes through the whole history, tallies the
// tokens of its slice in shared memory, and touches only their logits. Latency bounds it.
//
// Constants: T (element type), SLICE (tokens per block).

#include "common/limits.cuh"
#include "common/ptx/convert.cuh"
#include "common/ptx/sync.cuh"
#include "common/reduce.cuh"
#include "common/table.cuh"

// A tally is how often the token was generated, and these flags.
constexpr uint32_t IN_PROMPT = 1u << 30, BANNED = 1u << 31;
constexpr int IN_FLIGHT = 8;  // loads of each thread

struct Params {
  Rows<T> logits;
  Table history;       // [requests, capacity]
  Table stop_tokens;   // [requests, num_stop_tokens]
  Table banned_words;  // [requests, num_words, word_length]
  Integers requests;   // by row, like lengths; the rest go by request
  Integers lengths;
  Integers prompt_lens;
  Integers min_tokens;
  Floats repetition;
  Floats frequency;
  Floats presence;
  int vocabulary;
  int num_requests;
  int capacity;
  int num_stop_tokens;
  int num_words;
  int word_length;
  bool has_lengths;
};

struct Shared {
  uint32_t tallies[SLICE];
  int warp_ends[THREADS / WARP_SIZE];
};

struct Slice {
  int first;
  int size;
  uint32_t* tallies;

  __device__ bool holds(int64_t token) const { return token >= first && token < first + size; }

  __device__ void flag(int64_t token, uint32_t flag) const {
    if (holds(token)) atomicOr(&tallies[token - first], flag);
  }

  __device__ void count(int64_t token) const {
    if (holds(token)) atomicAdd(&tallies[token - first], 1u);
  }
};

// Returns the position after the last token.
__device__ int tally_history(const Params& p, int request, int length, int64_t prompt_length,
                             const Slice& slice) {
  int end = 0;
  for (int first = threadIdx.x; first < length; first += IN_FLIGHT * THREADS) {
    int tokens[IN_FLIGHT];
#pragma unroll
    for (int t = 0; t < IN_FLIGHT; ++t) {
      tokens[t] = p.history.index_below(MAX_INT32, request, min(first + t * THREADS, length - 1));
    }
#pragma unroll
    for (int t = 0; t < IN_FLIGHT; ++t) {
      const int position = first + t * THREADS;
      if (position >= length || tokens[t] < 0) continue;
      end = position + 1;
      if (position < prompt_length) {
        slice.flag(tokens[t], IN_PROMPT);
      } else {
        slice.count(tokens[t]);
      }
    }
  }
  return reduce_row<THREADS>(end, Max{}, shared_memory<Shared>().warp_ends);
}

// A word's last token is banned if the history ends with the others.
__device__ void ban_word(const Params& p, int request, int word, int end, const Slice& slice) {
  int last = -1;
  while (last + 1 < p.word_length && p.banned_words(request, word, last + 1) >= 0) ++last;
  if (last < 0 || last > end) return;
  for (int i = 0; i < last; ++i) {
    if (p.banned_words(request, word, i) != p.history(request, end - last + i)) return;
  }
  slice.flag(p.banned_words(request, word, last), BANNED);
}

struct Penalties {
  float repetition;
  float frequency;
  float presence;

  __device__ float apply(float logit, uint32_t tally) const {
    if (tally & BANNED) return -infinity();
    if (repetition > 0.0f) logit = logit > 0.0f ? logit / repetition : logit * repetition;
    const uint32_t times = tally & ~IN_PROMPT;
    return times ? logit - (times * frequency + presence) : logit;
  }
};

__device__ void update_logits(T* logits, const Slice& slice, Penalties penalties) {
  static_assert(SLICE % (IN_FLIGHT * THREADS) == 0);
  for (int first = threadIdx.x; first < slice.size; first += IN_FLIGHT * THREADS) {
    uint32_t tallies[IN_FLIGHT];
    T loaded[IN_FLIGHT] = {};
#pragma unroll
    for (int t = 0; t < IN_FLIGHT; ++t) {
      tallies[t] = slice.tallies[first + t * THREADS];
      if (tallies[t]) loaded[t] = load_word<T>(logits + first + t * THREADS);
    }
#pragma unroll
    for (int t = 0; t < IN_FLIGHT; ++t) {
      if (!tallies[t]) continue;
      const float logit = penalties.apply(to_float(loaded[t]), tallies[t]);
      store_word(logits + first + t * THREADS, from_float<T>(logit));
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    apply_penalties(const __grid_constant__ Params p) {
  const uint32_t row_blocks = ceil_div(p.vocabulary, SLICE);
  const int row = blockIdx.x / row_blocks, first = blockIdx.x % row_blocks * SLICE;
  const Slice slice = {first, min(p.vocabulary - first, SLICE), shared_memory<Shared>().tallies};
  for (int i = threadIdx.x; i < SLICE; i += THREADS) slice.tallies[i] = 0;
  __syncthreads();
  release_next_kernel();
  wait_for_prior_kernel();
  const int64_t request = p.requests.data ? p.requests[row] : row;
  if (request < 0 || request >= p.num_requests) return;

  const Penalties penalties = {p.repetition[request], p.frequency[request], p.presence[request]};
  const int64_t length = p.has_lengths ? max(p.lengths[row], int64_t(0)) : p.capacity;
  const int64_t prompt_length = max(p.prompt_lens[request], int64_t(0));
  const int end = tally_history(p, request, min(length, int64_t(p.capacity)), prompt_length, slice);
  for (int word = threadIdx.x; word < p.num_words; word += THREADS) {
    ban_word(p, request, word, end, slice);
  }
  const int64_t generated = max((p.has_lengths ? length : end) - prompt_length, int64_t(0));
  if (generated < p.min_tokens[request]) {
    for (int i = threadIdx.x; i < p.num_stop_tokens; i += THREADS) {
      slice.flag(p.stop_tokens(request, i), BANNED);
    }
  }
  __syncthreads();
  update_logits(p.logits.row(row) + first, slice, penalties);
}
