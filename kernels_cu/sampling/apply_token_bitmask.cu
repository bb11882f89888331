// Sets the logits whose bit is 0 to -inf. A thread takes a vector, and reads it only if its bits
// differ. Memory bounds the speed.
//
// Constants: T (element type), VECTOR (elements per load).

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"
#include "common/vector.cuh"

constexpr int WORD_BITS = 32;
constexpr uint32_t ALL_ALLOWED = (1u << VECTOR) - 1;

struct Params {
  Rows<T> logits;
  Rows<const uint32_t> bitmask;
  Integers rows;
  int num_rows;  // that both arrays have
  int width;     // likewise, in tokens
};

extern "C" __global__ void __launch_bounds__(THREADS)
    apply_token_bitmask(const __grid_constant__ Params p) {
  const uint32_t row_blocks = ceil_div(p.width, THREADS * VECTOR), entry = blockIdx.x / row_blocks;
  const int token = (blockIdx.x % row_blocks * THREADS + threadIdx.x) * VECTOR;
  release_next_kernel();
  wait_for_prior_kernel();
  const int64_t row = p.rows.data ? p.rows[entry] : entry;
  if (row < 0 || row >= p.num_rows || token >= p.width) return;

  const uint32_t word = load_word<uint32_t>(p.bitmask.row(row) + token / WORD_BITS);
  const uint32_t allowed = word >> token % WORD_BITS & ALL_ALLOWED;
  if (allowed == ALL_ALLOWED) return;
  T* logits = p.logits.row(row) + token;
  Vector<T, VECTOR> vector = {};
  if (allowed) vector = load<VECTOR>(logits);
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    if (!(allowed >> i & 1)) vector[i] = from_float<T>(-infinity());
  }
  store(logits, vector);
}
