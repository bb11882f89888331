// Lists the blocks that a mask keeps, as the index arrays of a paged attention call in which each
// row of blocks is a request.
//
// A causal row lists the kept keys before its first query's position, and then all from there to
// its last query's. Attention aligns queries with the list's end, which is then the right place.
//
// The grid is (row, pattern), and a thread takes a column at a time.
//
// Constants: HAS_RUNS (a table entry is a run of one-key pages, as in attention/problem.cuh, rather
// than a page).

#include "common/arrays.cuh"
#include "common/limits.cuh"
#include "common/ptx/sync.cuh"
#include "common/scan.cuh"

// How an axis of `length` is cut into `count` blocks: at `offsets`, or else every `size`.
struct Cuts {
  Rows<const int32_t> offsets;  // [pattern, count + 1, 1]; of an int64 only the low word is read
  int words;
  int size;
  int count;
  int length;

  __device__ int start(int block) const {
    if (!offsets) return min(int64_t(block) * size, int64_t(length));
    return min(max(load_word<int32_t>(offsets.row(blockIdx.y * words, block * words)), 0), length);
  }
};

struct Params {
  Rows<const uint8_t> mask;  // [pattern, row, column, 1]
  Cuts rows;
  Cuts columns;
  bool causal;
  Rows<int32_t> table;  // [pattern, row, entry]
  Rows<int32_t> run_starts;
  Rows<int32_t> seq_lens;
  Rows<int32_t> row_starts;
};

// Entries in the high word and keys in the low one, so that one scan counts both.
using Counts = uint64_t;

struct Shared {
  Counts warp_counts[THREADS / WARP_SIZE];
};

__device__ void list(const Params& p, Counts before, int column, int first_key) {
  const int entry = min(int(before >> 32), p.columns.count), keys_before = uint32_t(before);
  store_word(p.table.row(blockIdx.y, blockIdx.x) + entry,
             HAS_RUNS ? first_key - keys_before : column);
  if (HAS_RUNS) store_word(p.run_starts.row(blockIdx.y, blockIdx.x) + entry, keys_before);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    list_blocks(const __grid_constant__ Params p) {
  const uint32_t row = blockIdx.x, pattern = blockIdx.y;
  Counts* warp_counts = shared_memory<Shared>().warp_counts;
  release_next_kernel();
  wait_for_prior_kernel();

  const int first_query = p.rows.start(row), end_query = p.rows.start(row + 1);
  const auto position = [&](int query) { return max(query + p.columns.length - p.rows.length, 0); };
  const int diagonal = p.causal ? position(first_query) : p.columns.length;
  const int diagonal_end = p.causal ? max(position(end_query), diagonal) : diagonal;

  Counts listed = 0;
  for (int first = 0; first < p.columns.count; first += THREADS) {
    const int column = min(first + int(threadIdx.x), p.columns.count);
    const int begin = p.columns.start(column);
    int keys = 0;
    if (column < p.columns.count) {
      const int end = min(p.columns.start(column + 1), HAS_RUNS ? diagonal : diagonal_end);
      const bool is_kept = load_word<uint8_t>(p.mask.row(pattern, row, column));
      if (is_kept || begin >= diagonal) keys = end - begin;
    }
    const Counts own = keys > 0 ? Counts(1) << 32 | keys : 0;
    const Counts before = listed + scan_block<THREADS>(own, warp_counts) - own;
    if (keys > 0) list(p, before, column, begin);
    for (int warp = 0; warp < THREADS / WARP_SIZE; ++warp) listed += warp_counts[warp];
    __syncthreads();
  }

  if constexpr (HAS_RUNS) {
    if (threadIdx.x == 0) list(p, listed, 0, diagonal);
    for (int entry = (listed >> 32) + 1 + threadIdx.x; entry <= p.columns.count; entry += THREADS) {
      store_word(p.run_starts.row(pattern, row) + entry, MAX_INT32);  // never
    }
    listed += diagonal_end - diagonal;
  }
  if (threadIdx.x == 0) {
    store_word(p.seq_lens.row(pattern) + row, int(listed));
    store_word(p.row_starts.row(pattern) + row, first_query);
    if (row + 1 == p.rows.count) store_word(p.row_starts.row(pattern) + row + 1, end_query);
  }
}
