// scores[token, key] = sum over heads of weights[token, head] * relu(q[token, head] . k[key]).
//
// A token's heads are the rows of the product, and stay in shared memory. The warps of its blocks,
// along the grid's second axis, take turns at runs of WARP_SIZE keys. Memory bounds a decode step.
//
// Further constants: HEAD_ROWS (the heads, in whole fragments), MULTIPLIES_CODES (q and k stay
// e4m3, for FP8 tensor cores), Q_VECTOR and KV_VECTOR (elements per load).

#include "attention/scores.cuh"
#include "attention/tiles.cuh"
#include "common/ptx/sync.cuh"
#include "sparse/head_weights.cuh"
#include "sparse/index_turn.cuh"

constexpr int WARPS = THREADS / WARP_SIZE;
using Operand = TypeIf<MULTIPLIES_CODES, Cached, T>;
constexpr int STEP = 2 * CHUNK_BYTES / sizeof(Operand);  // the columns of one product
constexpr int COLUMNS = ceil_div(HEAD_DIM, STEP) * STEP;

using KeyRun = HeadTile<Cached, WARP_SIZE, COLUMNS>;

struct Params {
  Turn turn;
  Rows<const Weight> weights;  // [token, head, 1]
};

struct Shared {
  HeadTile<Operand, HEAD_ROWS, COLUMNS> q;
  KeyRun keys[WARPS];
  float weights[HEAD_ROWS];
  float sums[WARPS][WARP_SIZE];
};

__device__ void copy_query(const Params& params, const Request& request) {
  const Problem& p = params.turn.problem;
  Shared& shared = shared_memory<Shared>();
  const int token = params.turn.token(), heads = p.output.group.value;
  for (int head = threadIdx.x / LINE_CHUNKS; head < HEAD_ROWS; head += THREADS / LINE_CHUNKS) {
    const Query* source = p.q.row(request.index, token, head);
    if constexpr (sizeof(Cached) < sizeof(Operand)) {
      copy_row_as_widened<HEAD_DIM, Q_VECTOR>(shared.q, head, source, head < heads);
    } else {
      copy_row<HEAD_DIM, Q_VECTOR>(shared.q, head, source, head < heads);
    }
  }
  for (int head = threadIdx.x; head < HEAD_ROWS; head += THREADS) {
    shared.weights[head] = head < heads ? head_weight(p, params.weights, token, head) : 0.0f;
  }
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();
}

// Each lane gives the address of one key, or null.
__device__ void copy_keys(KeyRun& keys, const Cached* own) {
#pragma unroll
  for (int first = 0; first < WARP_SIZE; first += WARP_SIZE / LINE_CHUNKS) {
    const int row = first + lane_index() / LINE_CHUNKS;
    const uint64_t source = __shfl_sync(FULL_WARP, uint64_t(own), row);
    copy_row<HEAD_DIM, KV_VECTOR>(keys, row, reinterpret_cast<const Cached*>(source), source != 0);
  }
  cp_async_commit();
  cp_async_wait<0>();
  __syncwarp();
}

// Gives each lane its key's score, but for the key's scale.
__device__ float score_keys(KeyRun& keys) {
  Shared& shared = shared_memory<Shared>();
  const int warp = threadIdx.x / WARP_SIZE, lane = lane_index();
  Accumulator<WARP_SIZE> products[HEAD_ROWS / FRAGMENT] = {};
#pragma unroll
  for (int column = 0; column < COLUMNS; column += STEP) {
    const Fragment k[] = {read_fragment<Operand>(keys, 0, column),
                          read_fragment<Operand>(keys, FRAGMENT, column)};
#pragma unroll
    for (int head = 0; head < HEAD_ROWS; head += FRAGMENT) {
      const Fragment q = read_fragment<Operand>(shared.q, head, column);
#pragma unroll
      for (int i = 0; i < 2; ++i) mma<Operand>(products[head / FRAGMENT].part(i), q, k[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < WARP_SIZE / ROW_LANES; ++i) {
    float sum = 0.0f;
#pragma unroll
    for (int head = 0; head < HEAD_ROWS; head += 8) {
      const float product = products[head / FRAGMENT].in_row(head / 8 % 2, i);
      sum += shared.weights[head + lane / 4] * (product < 0.0f ? 0.0f : product);
    }
#pragma unroll
    for (int distance = 4; distance < WARP_SIZE; distance *= 2) {
      sum += __shfl_xor_sync(FULL_WARP, sum, distance);
    }
    if (lane < 4) shared.sums[warp][products->column(i / 2 * 4 + i % 2)] = sum;
  }
  __syncwarp();
  return shared.sums[warp][lane];
}

extern "C" __global__ void __launch_bounds__(THREADS)
    index_scores(const __grid_constant__ Params params) {
  const Turn& turn = params.turn;
  const Problem& p = turn.problem;
  release_next_kernel();
  wait_for_prior_kernel();

  const Candidates candidates = turn.candidates();
  const int count = candidates.count, warp = threadIdx.x / WARP_SIZE;
  if (count <= turn.top_k || blockIdx.y * THREADS >= count) return;
  copy_query(params, candidates.request);

  KeyRun& keys = shared_memory<Shared>().keys[warp];
  const uint32_t layer = p.layer();
  for (int first = blockIdx.y * THREADS + warp * WARP_SIZE; first < count;
       first += gridDim.y * THREADS) {
    const int key = first + lane_index();
    const KeyPlace at = turn.place(candidates.request, min(key, count - 1));
    float scale = at.exists() ? 1.0f : NAN;
    if (sizeof(Cached) == 1 && at.exists())
      scale = load_word<float>(p.k_scales.row(layer, at.page, at.slot));
    copy_keys(keys, at.exists() ? p.k.row(layer, at.page, at.slot) : nullptr);
    const float score = fmaxf(scale * score_keys(keys), -infinity());  // which a NaN becomes
    if (key < count) store_word(turn.scores.row(blockIdx.x) + key, score);
  }
}
