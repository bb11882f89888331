// slot = block_table[request, position / page_size] * page_size + position % page_size, or -1 where
// there is no such page. A thread takes a token, and latency bounds the speed.
//
// Constants: Index (type of the table's entries and of the slots).

#include "common/limits.cuh"
#include "common/offsets.cuh"
#include "common/ptx/sync.cuh"

struct Params {
  Rows<const Index> block_table;  // with page_indptr, one row
  Offsets entries;                // of a row of the table
  Integers requests;
  Integers positions;
  Index* slots;
  int num_requests;
  int num_tokens;
  int page_size;
};

__device__ Index slot_of(const Params& p, int64_t request, int64_t position) {
  if (request < 0 || request >= p.num_requests || position < 0) return -1;
  const int64_t entry = position / p.page_size, in_page = position - entry * p.page_size;
  const Span entries = p.entries.span(request);
  if (entry >= entries.size()) return -1;
  const int64_t page = load_word<Index>(p.block_table.row(request) + entries.begin + entry);
  if (page < 0 || page > MAX_INT32) return -1;
  const int64_t slot = page * p.page_size + in_page;
  return Index(slot) == slot ? slot : -1;
}

extern "C" __global__ void __launch_bounds__(THREADS) kv_slots(const __grid_constant__ Params p) {
  const uint32_t token = blockIdx.x * THREADS + threadIdx.x;
  release_next_kernel();
  wait_for_prior_kernel();
  if (token >= p.num_tokens) return;

  store_word(p.slots + token, slot_of(p, p.requests[token], p.positions[token]));
}
