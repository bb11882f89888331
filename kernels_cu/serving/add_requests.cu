// Puts prompts into slots, a block to each. A slot keeps the pages of the request before, for
// schedule_step.cu to reuse or free. Latency bounds the speed.

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"
#include "serving/batch.cuh"

struct Params {
  Batch batch;
  Integers prompts;
  Integers cu_seqlens;  // null for one prompt
  Integers slots;
  Integers ids;
  Integers max_new_tokens;
  int num_tokens;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    add_requests(const __grid_constant__ Params p) {
  const Batch& batch = p.batch;
  release_next_kernel();
  wait_for_prior_kernel();

  const int prompt = blockIdx.x;
  const int64_t slot = p.slots[prompt];
  if (slot < 0 || slot >= batch.num_slots) return;
  const int64_t start = p.cu_seqlens[prompt], id = p.ids[prompt];
  const int64_t end = p.cu_seqlens.data ? p.cu_seqlens[prompt + 1] : p.num_tokens;
  const bool has_id = 0 <= id && id <= MAX_INT32;
  const bool fits =
      has_id && 0 <= start && start <= end && end <= p.num_tokens && end - start < batch.longest;
  const int length = fits ? end - start : 0;

  for (int i = threadIdx.x; i < batch.max_len; i += THREADS) {
    put(batch.tokens_of(slot), i,
        i < length ? within(p.prompts[start + i], NONE, MAX_INT32) : NONE);
  }
  if (threadIdx.x > 0) return;

  const int room = within(p.max_new_tokens[prompt], 0, batch.longest - length);
  put(batch.status, slot, end == start ? EMPTY : !fits ? REFUSED : room > 0 ? RUNNING : AT_LIMIT);
  put(batch.lengths, slot, length);
  put(batch.prompt_lens, slot, length);
  put(batch.max_lens, slot, length + room);
  put(batch.cached_lens, slot, 0);
  put(batch.ids, slot, has_id ? int(id) : NONE);
  put(batch.num_published, slot, has_id ? ~int(id) : NONE);  // `ids` may change before it is sent
  put(batch.num_drafts, slot, 0);
  put(batch.draft_limits, slot, batch.max_drafts);
}
