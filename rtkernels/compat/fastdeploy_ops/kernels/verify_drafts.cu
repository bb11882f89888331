// Accepts each slot's drafts while they are among the target's candidates, adds one of those, and
// stops the slot at an end token or at its longest answer. A thread takes a slot.

#include "common/random.cuh"
#include "tensors.cuh"

struct Params {
  Ints<PER_SLOT> accept_tokens;
  Ints<PER_SLOT> accept_num;
  Ints<PER_SLOT> step_idx;
  Ints<PER_SLOT> stop_flags;
  const Ints<PER_SLOT> seq_lens_encoder;
  const Ints<PER_SLOT> seq_lens_this_time;
  const Ints<PER_SLOT> draft_tokens;
  const Ints<PER_SLOT> max_dec_len;
  const Ints<PER_SLOT> is_block_step;
  const Ints<PER_SLOT> output_cum_offsets;
  const Reals<PER_SLOT> topp;
  const Ints<> verify_tokens;  // each row's candidates, the likeliest first
  const Reals<> verify_scores;
  const Ints<> actual_candidate_len;
  const Ints<> end_tokens;
  int64_t draw;  // which call this is
  Positive max_seq_len;
  int verify_window;
  bool enable_topp;
  bool benchmark_mode;
  bool only_the_best;
  bool stops_all;
  int slots;
};

__device__ int64_t count_candidates(const Params& p, int64_t row) {
  return lesser(p.actual_candidate_len[row], p.verify_tokens.all.columns);
}

// How many of a slot's drafts pass. Its rows of candidates start at `row`.
__device__ int64_t count_passed(const Params& p, int64_t slot, int64_t row) {
  if (p.benchmark_mode || p.seq_lens_encoder[slot] != 0) return 0;
  const int64_t drafts = lesser(p.seq_lens_this_time[slot], p.draft_tokens.all.columns) - 1;
  const auto has_rank = [&](int64_t draft, int64_t rank) {
    return draft < drafts && rank < p.verify_tokens.all.columns &&
           p.draft_tokens(slot, draft + 1) == p.verify_tokens(row + draft, rank);
  };
  const auto passes = [&](int64_t draft) {
    const int64_t candidates = p.only_the_best ? 1 : count_candidates(p, row + draft);
    for (int64_t rank = 0; rank < candidates; ++rank) {
      if (has_rank(draft, rank)) return true;
    }
    return false;
  };
  int64_t passed = 0;
  while (passes(passed)) ++passed;

  // A second best passes too, if a window of drafts after it are all the best.
  if (p.only_the_best || !has_rank(passed, 1)) return passed;
  for (int i = 1; i <= p.verify_window; ++i) {
    if (!has_rank(passed + i, 0)) return passed;
  }
  return passed + 1 + p.verify_window;
}

__device__ int64_t final_token(const Params& p, int64_t slot, int64_t row) {
  if (p.enable_topp) {
    const Random random{0, uint64_t(p.draw), uint32_t(slot), RandomStream::verify};
    float left = random.uniform(0) * p.topp[slot];
    for (int64_t rank = 0; rank < count_candidates(p, row); ++rank) {
      left -= p.verify_scores(row, rank);
      if (left <= 0) return p.verify_tokens(row, rank);
    }
  }
  return p.verify_tokens(row, 0);
}

extern "C" __global__ void verify_drafts(const __grid_constant__ Params p) {
  for (int64_t slot : in_grid(p.slots)) {
    if (p.is_block_step[slot] || p.stop_flags[slot]) continue;
    const int64_t row = slot * p.max_seq_len - p.output_cum_offsets[slot];
    const int64_t passed = count_passed(p, slot, row),
                  room = p.max_dec_len[slot] - p.step_idx[slot];
    int64_t count = 0;
    bool stops = false;
    for (; count <= passed && !stops; ++count) {
      const int64_t token = count < passed ? int64_t(p.draft_tokens(slot, count + 1))
                                           : final_token(p, slot, row + count);
      const bool is_full = count + 1 >= room;
      p.accept_tokens(slot, count) = is_full ? int64_t(p.end_tokens[0]) : token;
      stops = is_full || p.end_tokens.has(token);
    }
    p.accept_num[slot] = count;
    p.step_idx[slot] += count;
    p.stop_flags[slot] = stops || p.stops_all;
  }
}
