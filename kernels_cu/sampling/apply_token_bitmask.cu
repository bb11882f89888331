// Sets the logits whose bit is 0 to -inf. A warp takes a run of one row, and a lane IN_FLIGHT
// vectors of that. It reads a vector only if its bits differ, so the loads of the row's index, the
// bits and the logits follow each other; with several in flight, memory bounds the speed.
//
// Constants: T (element type), VECTOR (elements per load), IN_FLIGHT.

#include "common/arrays.cuh"
#include "common/ptx/read_ahead.cuh"
#include "common/ptx/sync.cuh"
#include "common/vector.cuh"

constexpr int WORD_BITS = 32;
constexpr uint32_t ALL_ALLOWED = (1u << VECTOR) - 1;
constexpr int STEP = WARP_SIZE * VECTOR;  // tokens from one of a lane's vectors to the next
constexpr int WARP_TOKENS = IN_FLIGHT * STEP;

struct Params {
  Rows<T> logits;
  Rows<const uint32_t> bitmask;
  Integers rows;
  int64_t count;  // of the rows to mask
  int num_rows;   // that both arrays have
  int width;      // likewise, in tokens
};

// The bits of the vector that starts at `token`.
__device__ uint32_t allowed_at(const Params& p, int64_t row, int token) {
  const uint32_t* address = p.bitmask.row(row) + token / WORD_BITS;
  const uint32_t word = token < p.width ? load_word<uint32_t>(address) : ~0u;
  return word >> token % WORD_BITS & ALL_ALLOWED;
}

// Reading ahead saves 4% on an H100 where rows do not start on lines of the cache.
template <int N>
__device__ Vector<T, N> load_logits(const T* address) {
  if constexpr (N * sizeof(T) == sizeof(uint4)) {
    return {load_reading_ahead(address)};
  } else {
    return load<N>(address);
  }
}

__device__ Vector<T, VECTOR> masked(Vector<T, VECTOR> vector, uint32_t allowed) {
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    if (!(allowed >> i & 1)) vector[i] = from_float<T>(-infinity());
  }
  return vector;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    apply_token_bitmask(const __grid_constant__ Params p) {
  const uint64_t run = (uint64_t(blockIdx.x) * THREADS + threadIdx.x) / WARP_SIZE;
  const uint32_t row_runs = ceil_div(p.width, WARP_TOKENS);
  const int64_t entry = run / row_runs;
  const int first = run % row_runs * WARP_TOKENS + threadIdx.x % WARP_SIZE * VECTOR;
  release_next_kernel();
  wait_for_prior_kernel();
  if (entry >= p.count) return;
  const int64_t row = p.rows.data ? p.rows[entry] : entry;
  if (row < 0 || row >= p.num_rows) return;

  T* logits = p.logits.row(row) + first;
  uint32_t allowed[IN_FLIGHT];
  Vector<T, VECTOR> vectors[IN_FLIGHT] = {};
#pragma unroll
  for (int v = 0; v < IN_FLIGHT; ++v) allowed[v] = allowed_at(p, row, first + v * STEP);
#pragma unroll
  for (int v = 0; v < IN_FLIGHT; ++v) {
    if (allowed[v] && allowed[v] != ALL_ALLOWED)
      vectors[v] = load_logits<VECTOR>(logits + v * STEP);
  }
#pragma unroll
  for (int v = 0; v < IN_FLIGHT; ++v) {
    if (allowed[v] != ALL_ALLOWED) store(logits + v * STEP, masked(vectors[v], allowed[v]));
  }
}
