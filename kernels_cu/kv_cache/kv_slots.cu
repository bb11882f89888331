// slot = block_table[request, position / page_size] * page_size + position % page_size, or -1 where
// there is no such page. A thread takes a token, and latency bounds the speed.
//
// Constants: Index (type of the table's entries and of the slots).

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"

struct Params {
  Rows<const Index> block_table;  // with page_indptr, one row
  Integers page_indptr;
  Integers requests;
  Integers positions;
  Index* slots;
  int64_t table_width;
  int num_requests;
  int num_tokens;
  int page_size;
};

__device__ Index slot_of(const Params& p, int64_t request, int64_t position) {
  if (request < 0 || request >= p.num_requests || position < 0) return -1;
  int64_t entry = position / p.page_size, end = p.table_width;
  const int64_t in_page = position - entry * p.page_size;
  if (p.page_indptr.data) {
    entry += p.page_indptr[request];
    end = min(end, p.page_indptr[request + 1]);
  }
  if (entry < 0 || entry >= end) return -1;
  const int64_t page = load_word<Index>(p.block_table.row(request) + entry);
  const int64_t slot = page * p.page_size + in_page;
  return page < 0 || Index(slot) != slot ? -1 : slot;
}

extern "C" __global__ void __launch_bounds__(THREADS) kv_slots(const __grid_constant__ Params p) {
  const uint32_t token = blockIdx.x * THREADS + threadIdx.x;
  release_next_kernel();
  wait_for_prior_kernel();
  if (token >= p.num_tokens) return;

  store_word(p.slots + token, slot_of(p, p.requests[token], p.positions[token]));
}
