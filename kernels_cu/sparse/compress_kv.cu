// entries[token] = the sum of kv * softmax(gate + bias) over the group of RATIO tokens that this
// token completes, channel by channel; zeros if it completes none.
//
// With OVERLAPS a row has two halves. The first half of the group before joins the softmax, beside
// this group's second. The grid is (token, stretch of channels). SHARERS adjacent lanes divide the
// rows of a vector of channels. Memory bounds a prefill, and latency a decode step.
//
// Constants: T, Out, Bias, Index (of the table), HAS_GATE, HAS_BIAS, DIM (of an entry), VECTOR.

#include "common/divisor.cuh"
#include "common/limits.cuh"
#include "common/offsets.cuh"
#include "common/ptx/approximate.cuh"
#include "common/ptx/sync.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"

constexpr int ROWS = (1 + OVERLAPS) * RATIO;
constexpr int BATCH = 4;  // rows whose loads are in flight together

struct Params {
  Rows<const T> kv;  // [layer, page, slot, channel]
  Rows<const T> gate;
  Rows<const Bias> bias;    // [RATIO, channel]
  Rows<const Index> table;  // with page_indptr, one row
  Offsets storage;          // along a row of the table
  Integers requests;
  Integers positions;
  Integers layer;
  Rows<Out> entries;
  int32_t* groups;
  IndexDivisor page_size;
  int num_requests;
  int num_pages;
  int num_layers;
};

// A token's part in an entry. The default has no weight.
struct Term {
  bool exists;
  Vector<T, VECTOR> kv;
  Vector<T, VECTOR> gate;
  Vector<Bias, VECTOR> bias;
};

// An online softmax for each channel.
struct Pool {
  float peaks[VECTOR], weights[VECTOR] = {}, sums[VECTOR] = {};

  __device__ Pool() {
#pragma unroll
    for (float& peak : peaks) peak = -0x1p127f;  // -inf would make a NaN
  }

  __device__ void raise_peak(int i, float peak) {
    const float shrink = exp2_approx((peaks[i] - peak) * LOG2_E);
    weights[i] *= shrink;
    sums[i] *= shrink;
    peaks[i] = peak;
  }

  __device__ void add(const Term& term) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const float logit = to_float(term.gate[i]) + to_float(term.bias[i]);
      raise_peak(i, fmaxf(peaks[i], logit));
      const float weight = exp2_approx((logit - peaks[i]) * LOG2_E);
      weights[i] += weight;
      sums[i] += weight * to_float(term.kv[i]);
    }
  }

  // By the whole warp.
  __device__ Vector<float, VECTOR> result() {
    Vector<float, VECTOR> means;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      raise_peak(i, reduce_lanes<SHARERS>(peaks[i], Max{}));
      const float total = reduce_lanes<SHARERS>(weights[i], Sum{});
      const float sum = reduce_lanes<SHARERS>(sums[i], Sum{});
      means[i] = total == 0.0f ? 0.0f : sum / total;
    }
    return means;
  }
};

// The rows that one entry pools.
struct Window {
  const Index* pages;
  int num_entries;
  int layer;
  int first_position;

  // A row that lies before the request's start, or in no page, does not exist.
  __device__ Term read(const Params& p, int row, int channel) const {
    const int position = first_position + row;
    if (row >= ROWS || position < 0 || channel >= DIM) return {};
    const int entry = p.page_size.quotient(position), slot = p.page_size.remainder(position);
    const Index page = entry < num_entries ? load_word<Index>(pages + entry) : -1;
    if (page < 0 || page >= p.num_pages) return {};
    channel += row / RATIO * DIM;
    Term term = {true, load<VECTOR>(p.kv.row(layer, page, slot) + channel)};
    if (HAS_GATE) term.gate = load<VECTOR>(p.gate.row(layer, page, slot) + channel);
    if (HAS_BIAS) term.bias = load<VECTOR>(p.bias.row(row % RATIO) + channel);
    return term;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    compress_kv(const __grid_constant__ Params p) {
  const int token = blockIdx.x, sharer = threadIdx.x % SHARERS;
  const int channel = (blockIdx.y * THREADS + threadIdx.x) / SHARERS * VECTOR;
  release_next_kernel();
  wait_for_prior_kernel();

  const int64_t request = p.requests[token], position = p.positions[token], layer = p.layer[0];
  const bool completes = uint64_t(request) < p.num_requests && uint64_t(layer) < p.num_layers &&
                         uint64_t(position) < MAX_INT32 && int(position) % RATIO == RATIO - 1;
  Vector<float, VECTOR> entry = {};
  if (completes) {
    const Span own = p.storage.span(request);
    const Window window = {p.table.row(request) + own.begin, own.size(), int(layer),
                           int(position) + 1 - ROWS};
    Pool pool;
#pragma unroll 1
    for (int first = 0; first < ROWS; first += BATCH * SHARERS) {
      Term terms[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        terms[i] = window.read(p, first + i * SHARERS + sharer, channel);
#pragma unroll
      for (const Term& term : terms) {
        if (term.exists) pool.add(term);
      }
    }
    entry = pool.result();
  }
  if (sharer > 0 || channel >= DIM) return;
  store(p.entries.row(token) + channel, from_floats<Out>(entry));
  if (channel == 0) store_word(p.groups + token, completes ? int(position) / RATIO : -1);
}
