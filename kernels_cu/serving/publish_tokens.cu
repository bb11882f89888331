// Copies each request's new tokens to its row of the mailbox, which the host reads meanwhile. A
// warp takes a request. The latency of the bus bounds the speed.
//
// A row is [stamp, id, progress, the answer so far]. The stamp holds the row's turn, which counts
// its requests, and below it a beat, which counts the launches. Progress is written after the
// tokens that it counts. A new request first clears it, then takes its turn, and only then writes
// its id and tokens: so a reader that finds the same turn before and after has read one request
// alone.
//
// Constants: STAMP, ID, PROGRESS and HEADER (where these and the answer start in a row), BEAT_BITS,
// STATUS_BITS (below the count of tokens, in progress), LOST (the status of a row that lacks tokens
// which were published before).

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"
#include "serving/batch.cuh"

constexpr uint32_t TURN = 1 << BEAT_BITS;

struct Params {
  Batch batch;
  Rows<int> mailbox;
};

// The host sees what any lane wrote before this ahead of what any lane writes after it.
__device__ void order_writes() {
  __syncwarp();
  __threadfence_system();
  __syncwarp();
}

__device__ bool holds_tokens(int progress, int count) {
  const int status = progress & (1 << STATUS_BITS) - 1;
  return status != EMPTY && status <= REFUSED && progress >> STATUS_BITS >= count;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    publish_tokens(const __grid_constant__ Params p) {
  const Batch& batch = p.batch;
  release_next_kernel();
  wait_for_prior_kernel();

  const int slot = (blockIdx.x * THREADS + threadIdx.x) / WARP_SIZE, lane = threadIdx.x % WARP_SIZE;
  if (slot >= batch.num_slots) return;
  int* const row = p.mailbox.row(slot);
  uint32_t stamp = get(row, STAMP);
  const int progress = get(row, PROGRESS);
  const Request request = batch.request(slot);
  const int count = min(request.length - request.prompt_len, batch.max_len - 1);
  const int status = within(get(batch.status, slot), EMPTY, REFUSED);
  const int published = get(batch.num_published, slot);

  if (published < 0) {
    stamp += TURN;
    if (lane == 0) put(row, PROGRESS, EMPTY);
    order_writes();
    if (lane == 0) put(row, STAMP, stamp);
    order_writes();
    const bool had_bad_id = status == REFUSED && get(batch.ids, slot) == NONE;
    if (lane == 0) put(row, ID, had_bad_id ? NONE : ~published);
  }
  for (int i = within(published, 0, count) + lane; i < count; i += WARP_SIZE) {
    put(row, HEADER + i, get(batch.tokens_of(slot), request.prompt_len + i));
  }
  order_writes();
  if (lane > 0) return;
  const bool is_whole = published < 0 || status == EMPTY || holds_tokens(progress, published);
  put(row, PROGRESS, count << STATUS_BITS | (is_whole ? status : LOST));
  put(row, STAMP, stamp / TURN * TURN + (stamp + 1) % TURN);
  put(batch.num_published, slot, count);
}
