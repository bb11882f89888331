// Finds where each slot's last tokens came before, a block to a slot. The longest match wins; of
// equal ones the prompt's, and then the earliest.

#include "totals.cuh"

struct Params {
  const Ints<PER_SLOT> input_ids;
  const Ints<PER_SLOT> input_ids_len;
  const Ints<PER_SLOT> pre_ids;
  const Ints<PER_SLOT> step_idx;
  const Ints<PER_SLOT> seq_lens_encoder;
  const Ints<PER_SLOT> seq_lens_decoder;
  Ints<PER_SLOT> matches;  // the tokens that follow: whether in the prompt, where, and how many
  int max_ngram_size;
  int slots;
};

extern "C" __global__ void find_ngrams(const __grid_constant__ Params p) {
  const int64_t slot = blockIdx.x, step = p.step_idx[slot];
  if (p.seq_lens_encoder[slot] > 0 || p.seq_lens_decoder[slot] == 0) return;
  const int64_t longest = lesser(p.max_ngram_size, step);

  // The length of the best match is in the high word, and the tokens after it are in the low one.
  const auto search = [&](const Ints<PER_SLOT>& tokens, int64_t count) {
    return maximum(count, [&](int64_t next) -> int64_t {
      int64_t length = 0;
      while (length < lesser(longest, next) &&
             tokens(slot, next - 1 - length) == p.pre_ids(slot, step - length))
        ++length;
      return length == 0 ? 0 : length << 32 | (count - next);
    });
  };
  const int64_t prompt_len = lesser(p.input_ids_len[slot], p.input_ids.all.columns);
  const int64_t answer_len = lesser(step, p.pre_ids.all.columns);
  const int64_t in_prompt = search(p.input_ids, prompt_len),
                in_answer = search(p.pre_ids, answer_len);
  if (threadIdx.x > 0) return;
  const bool is_in_prompt = in_prompt >> 32 >= in_answer >> 32;
  const int64_t following = uint32_t(is_in_prompt ? in_prompt : in_answer);
  p.matches(slot, 0) = is_in_prompt;
  p.matches(slot, 1) = (is_in_prompt ? prompt_len : answer_len) - following;
  p.matches(slot, 2) = following;
}
