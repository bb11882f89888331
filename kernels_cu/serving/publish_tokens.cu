// Copies each request's new tokens to its row of the mailbox, which the host reads meanwhile. A
// warp takes a request. The latency of the bus bounds the speed.
//
// A row is [id, progress, the answer so far]. Progress is written after the tokens that it counts.
// A new request first clears it, then writes its id, and only then its tokens: so a reader that
// finds the same id before and after has read nothing of another request.
//
// Constants: ID, PROGRESS and HEADER (where these two and the answer start in a row), STATUS_BITS
// (below the count of tokens, in progress).

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"
#include "serving/batch.cuh"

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

extern "C" __global__ void __launch_bounds__(THREADS)
    publish_tokens(const __grid_constant__ Params p) {
  const Batch& batch = p.batch;
  release_next_kernel();
  wait_for_prior_kernel();

  const int slot = (blockIdx.x * THREADS + threadIdx.x) / WARP_SIZE, lane = threadIdx.x % WARP_SIZE;
  if (slot >= batch.num_slots) return;
  const Request request = batch.request(slot);
  const int count = request.length - request.prompt_len;
  const int published = within(get(batch.num_published, slot), NONE, count);
  int* const row = p.mailbox.row(slot);

  if (published == NONE) {
    if (lane == 0) put(row, PROGRESS, EMPTY);
    order_writes();
    if (lane == 0) put(row, ID, get(batch.ids, slot));
    order_writes();
  }
  for (int i = max(published, 0) + lane; i < count; i += WARP_SIZE) {
    put(row, HEADER + i, get(batch.tokens_of(slot), request.prompt_len + i));
  }
  order_writes();
  if (lane > 0) return;
  put(row, PROGRESS, count << STATUS_BITS | within(get(batch.status, slot), EMPTY, REFUSED));
  put(batch.num_published, slot, count);
}
