// Decides which requests hold pages, moves pages between them and the free stack, and shares out
// the step's rows. Each decision is a running sum over the requests in the order of their ids, so
// one block does it all, without atomics. Latency bounds the speed.
//
// Constants: MAX_SLOTS (a power of two).

#include "common/limits.cuh"
#include "common/ptx/sync.cuh"
#include "common/scan.cuh"
#include "common/segments.cuh"
#include "common/sort.cuh"
#include "serving/batch.cuh"

struct Params {
  Batch batch;
  Step step;
  int reserve_pages;
};

struct Shared {
  int64_t queue[MAX_SLOTS];  // id above slot, sorted
  int granted[MAX_SLOTS];    // by slot: first its pages, then its rows
  int starts[MAX_SLOTS];     // by slot: where its pages lie among all that move
  ItemScan<THREADS> scan;

  __device__ int slot_at(int rank) const { return int(queue[rank] & MAX_INT32); }
};

__device__ void sort_queue(Shared& shared, const Batch& batch) {
  const int size = sorted_size(batch.num_slots);
  for (int slot = threadIdx.x; slot < size; slot += THREADS) {
    const int64_t id = slot < batch.num_slots ? get(batch.ids, slot) : MAX_INT32;
    shared.queue[slot] = id * (int64_t(1) << 32) + slot;
  }
  sort_keys(shared.queue, size, [](int64_t a, int64_t b) { return a < b; });
}

// A request gets all the pages that it needs, if they fit after those before it, or else none.
__device__ void grant_pages(Shared& shared, const Batch& batch, int reserve_pages) {
  const auto need = [&](int rank) {
    const Request request = batch.request(shared.slot_at(rank));
    // Room for this step's drafts, and for a draft model to go as far again beyond them. As this
    // does not depend on the drafts at hand, a request's need never shrinks.
    const int reach = min(request.length + 2 * batch.max_drafts, request.max_len);
    return request.runs ? ceil_div(reach, batch.page_size) : 0;
  };
  scan_items(shared.scan, batch.num_slots, need, [&](int rank, int64_t before, int pages) {
    const int slot = shared.slot_at(rank);
    const bool must_leave_reserve = before > 0 && batch.request(slot).cached_len == 0;
    const bool fits = before + pages + (must_leave_reserve ? reserve_pages : 0) <= batch.num_pages;
    shared.granted[slot] = fits ? pages : 0;
  });
}

// Calls `move(entry of the block table, n)` for the n-th entry, of all the slots', from column
// `from(slot)` up to `to(slot)`. The block shares them evenly. Gives their number, at most `limit`.
template <typename From, typename To, typename Move>
__device__ int move_pages(Shared& shared, const Batch& batch, From from, To to, int limit,
                          Move move) {
  const int64_t total = scan_items(
      shared.scan, batch.num_slots, [&](int slot) { return max(to(slot) - from(slot), 0); },
      [&](int slot, int64_t before, int) { shared.starts[slot] = within(before, 0, limit); });
  const int count = within(total, 0, limit);
  for (int n = threadIdx.x; n < count; n += THREADS) {
    const int slot = segment_of(shared.starts, batch.num_slots, n);
    move(batch.pages_of(slot) + from(slot) + (n - shared.starts[slot]), n);
  }
  __syncthreads();
  return count;
}

__device__ void exchange_pages(Shared& shared, const Batch& batch) {
  const auto held = [&](int slot) { return batch.held_by(slot); };
  const auto granted = [&](int slot) { return shared.granted[slot]; };
  int top = get(batch.num_free, 0);
  if (top < 0 || top > batch.num_pages) top = 0;  // above its true top lie pages that are held
  top += move_pages(shared, batch, granted, held, batch.num_pages - top, [&](int* entry, int n) {
    put(batch.free_pages, top + n, get(entry, 0));
    put(entry, 0, NONE);
  });
  top -= move_pages(shared, batch, held, granted, top,
                    [&](int* entry, int n) { put(entry, 0, get(batch.free_pages, top - 1 - n)); });

  if (threadIdx.x == 0) put(batch.num_free, 0, top);
  for (int slot = threadIdx.x; slot < batch.num_slots; slot += THREADS) {
    put(batch.num_held, slot, granted(slot));
    if (granted(slot) == 0) put(batch.cached_lens, slot, 0);
    shared.granted[slot] = 0;
  }
  __syncthreads();
}

// Gives each request that has pages the rows that it `wants`, while they last. Gives those left.
template <typename Wants>
__device__ int grant_rows(Shared& shared, const Batch& batch, int rows, Wants wants) {
  const auto wanted = [&](int rank) {
    const int slot = shared.slot_at(rank);
    const Request request = batch.request(slot);
    return batch.held_by(slot) > 0 ? wants(request.length - request.cached_len, request) : 0;
  };
  const auto grant = [&](int rank, int64_t before, int count) {
    shared.granted[shared.slot_at(rank)] += within(rows - before, 0, count);
  };
  return within(rows - scan_items(shared.scan, batch.num_slots, wanted, grant), 0, rows);
}

__device__ void write_lengths(Shared& shared, const Batch& batch, const Step& step) {
  const auto rows = [&](int slot) { return shared.granted[slot]; };
  const auto write = [&](int slot, int first_row, int count) {
    const Request request = batch.request(slot);
    const int end = count > 0 ? request.cached_len + count : 0;
    put(step.cu_seqlens_q, slot, first_row);
    put(step.seq_lens, slot, end);
    put(batch.num_drafts, slot, max(end - request.length, 0));
    // Only if the user has lowered its limit.
    if (!request.runs && get(batch.status, slot) == RUNNING) put(batch.status, slot, AT_LIMIT);
  };
  const int total = scan_items(shared.scan, batch.num_slots, rows, write);
  if (threadIdx.x == 0) put(step.cu_seqlens_q, batch.num_slots, total);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    schedule_step(const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  release_next_kernel();
  wait_for_prior_kernel();

  sort_queue(shared, p.batch);
  grant_pages(shared, p.batch, p.reserve_pages);
  exchange_pages(shared, p.batch);

  const auto decodes = [](int pending, Request) { return pending == 1 ? 1 : 0; };
  const auto prefills = [](int pending, Request) { return pending > 1 ? pending : 0; };
  const auto drafts = [](int pending, Request r) { return pending == 1 ? r.num_drafts : 0; };
  int rows = grant_rows(shared, p.batch, p.step.num_rows, decodes);
  rows = grant_rows(shared, p.batch, rows, prefills);
  grant_rows(shared, p.batch, rows, drafts);
  write_lengths(shared, p.batch, p.step);
}
