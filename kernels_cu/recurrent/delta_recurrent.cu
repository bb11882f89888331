// The rule of problem.cuh, token by token: decode, draft tokens, and what cannot be chunked or
// has failed in chunks.
//
// The columns of a state do not depend on each other, so a block takes a strip of them. Its threads
// form GROUPS groups, which share out the rows; a thread holds VECTOR columns of its group's rows
// in registers. Since the output is also S^T q + (k.q) u for the state before the write, all of a
// token's sums over rows cross one barrier together. Reading and writing the state bounds the
// speed. So adjacent lanes hold what is adjacent in memory: columns, or with VALUE_MAJOR rows.
//
// Constants: those of problem.cuh, GROUPS, KEY_VECTOR (adjacent rows that a thread holds), VECTOR,
// KEEPS_EACH (the state after every token is stored), AHEAD and MIN_SHARED_BYTES (see
// prefetch_ahead).

#include "common/ptx/sync.cuh"
#include "common/reduce.cuh"
#include "recurrent/problem.cuh"

constexpr int GROUP_THREADS = THREADS / GROUPS;
constexpr int STRIP = GROUP_THREADS * VECTOR, STRIPS = ceil_div(VALUE_DIM, STRIP);
constexpr int RUNS = ceil_div(KEY_DIM / KEY_VECTOR, GROUPS), ROWS = RUNS * KEY_VECTOR;
constexpr int GATE_VECTOR = PER_CHANNEL ? KEY_VECTOR : 1;
constexpr bool SQUARES_MAY_OVERFLOW = NORMALIZES && !is_same<T, float16>;
// The gates of many channels, the addresses of many columns, or a second try would spill from 128.
constexpr bool NEEDS_REGISTERS = PER_CHANNEL || VALUE_MAJOR || SQUARES_MAY_OVERFLOW;
constexpr int MIN_BLOCKS = AHEAD > 0 ? 1 : (NEEDS_REGISTERS ? 384 : 512) / THREADS;

using Columns = Vector<float, VECTOR>;

// The part of one head's state that a thread holds.
struct Part {
  int head;
  int group;
  int column;

  __device__ int key(int row) const {
    return (row / KEY_VECTOR * GROUPS + group) * KEY_VECTOR + row % KEY_VECTOR;
  }
  __device__ bool has_row(int row) const { return ROWS * GROUPS == KEY_DIM || key(row) < KEY_DIM; }
  __device__ bool has_columns() const { return VALUE_DIM % STRIP == 0 || column < VALUE_DIM; }
};

// A thread's share of one token's inputs.
struct Token {
  Vector<T, KEY_VECTOR> q[RUNS], k[RUNS];
  Vector<Decay, GATE_VECTOR> g[PER_CHANNEL ? RUNS : 1];
  Vector<T, VECTOR> v;
  Beta beta;

  __device__ float query(int row) const { return to_floats(q[row / KEY_VECTOR])[row % KEY_VECTOR]; }
  __device__ float key(int row) const { return to_floats(k[row / KEY_VECTOR])[row % KEY_VECTOR]; }
};

// For a q or k whose squares overflow. Its norm takes the factor out again.
__device__ void shrink(Vector<T, KEY_VECTOR> (&runs)[RUNS]) {
#pragma unroll
  for (auto& run : runs) {
    auto values = to_floats(run);
#pragma unroll
    for (float& x : values.elements) x *= 0x1p-40f;
    run = from_floats<T>(values);
  }
}

__device__ Token load_token(const Params& p, Part part, int index) {
  Token token = {};
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    if (!part.has_row(run * KEY_VECTOR)) break;
    const int key = part.key(run * KEY_VECTOR);
    token.q[run] = load<KEY_VECTOR>(p.q.row(index, key_head_of(part.head)) + key);
    token.k[run] = load<KEY_VECTOR>(p.k.row(index, key_head_of(part.head)) + key);
    if (PER_CHANNEL) token.g[run] = load<GATE_VECTOR>(p.g.row(index, part.head) + key);
  }
  if (!PER_CHANNEL) token.g[0] = load<GATE_VECTOR>(p.g.row(index, part.head));
  if (part.has_columns()) token.v = load<VECTOR>(p.v.row(index, part.head) + part.column);
  if (DELTA) token.beta = load<1>(p.beta.row(index, part.head))[0];
  return token;
}

// Sums over rows, with q and k as they came.
struct Sums {
  Columns known;     // S^T k
  Columns recalled;  // S^T q
  float kq, kk, qq;

  __device__ void add(const Sums& other) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      known[i] += other.known[i];
      recalled[i] += other.recalled[i];
    }
    kq += other.kq;
    kk += other.kk;
    qq += other.qq;
  }
};

// Odd and even tokens take turns, so that none is overwritten while it is read.
struct Shared {
  union {
    Sums sums[2][GROUPS][GROUP_THREADS];
    uint8_t room[MIN_SHARED_BYTES];
  };
};

// With VALUE_MAJOR, the groups are adjacent lanes.
__device__ Sums sum_over_lanes(Sums sums) {
  const auto total = [](float& sum) { sum = reduce_lanes<GROUPS>(sum, Sum()); };
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    if (DELTA) total(sums.known[i]);
    total(sums.recalled[i]);
  }
  total(sums.kq);
  if (NORMALIZES) total(sums.kk);
  if (NORMALIZES) total(sums.qq);
  return sums;
}

__device__ Sums sum_over_groups(const Sums& own, Part part, int step) {
  if (VALUE_MAJOR) return sum_over_lanes(own);
  auto& sums = shared_memory<Shared>().sums[step % 2];
  sums[part.group][threadIdx.x % GROUP_THREADS] = own;
  __syncthreads();
  Sums total = sums[0][threadIdx.x % GROUP_THREADS];
#pragma unroll
  for (int group = 1; group < GROUPS; ++group) total.add(sums[group][threadIdx.x % GROUP_THREADS]);
  return total;
}

struct Strip {
  Part part;
  Columns rows[ROWS] = {};

  // With VALUE_MAJOR, calls `visit(address, first row, column)` for each run of rows in memory.
  template <typename Element, typename Function>
  __device__ void for_runs(const Rows<Element>& states, int64_t layer, int slot,
                           Function visit) const {
#pragma unroll
    for (int row = 0; row < ROWS; row += KEY_VECTOR) {
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        Element* run = states.row(layer, slot, part.head, part.column + i) + part.key(row);
        if (part.has_row(row) && part.has_columns()) visit(run, row, i);
      }
    }
  }

  __device__ void load_from(const Params& p, int slot) {
    const int64_t layer = p.layer[0];
    if constexpr (VALUE_MAJOR) {
      for_runs(p.states, layer, slot, [&](const State* source, int first, int i) {
        const auto run = to_floats(load<KEY_VECTOR>(source));
#pragma unroll
        for (int row = 0; row < KEY_VECTOR; ++row) rows[first + row][i] = run[row];
      });
    } else {
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        const State* source = p.states.row(layer, slot, part.head, part.key(row)) + part.column;
        if (part.has_row(row) && part.has_columns()) rows[row] = to_floats(load<VECTOR>(source));
      }
    }
  }

  __device__ void store_to(const Params& p, int slot) const {
    const int64_t layer = p.layer[0];
    if constexpr (VALUE_MAJOR) {
      for_runs(p.new_states, layer, slot, [&](State* target, int first, int i) {
        Vector<float, KEY_VECTOR> run;
#pragma unroll
        for (int row = 0; row < KEY_VECTOR; ++row) run[row] = rows[first + row][i];
        store(target, from_floats<State>(run));
      });
    } else {
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        State* target = p.new_states.row(layer, slot, part.head, part.key(row)) + part.column;
        if (part.has_row(row) && part.has_columns()) store(target, from_floats<State>(rows[row]));
      }
    }
  }

  __device__ void decay(const Params& p, const Token& token) {
    Vector<float, GATE_VECTOR> logs = {};
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      if (PER_CHANNEL ? row % KEY_VECTOR == 0 && part.has_row(row) : row == 0) {
        logs = log_decays(p, token.g[row / KEY_VECTOR], part.head, PER_CHANNEL ? part.key(row) : 0);
      }
      const float factor = natural_exp(logs[row % GATE_VECTOR]);
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) rows[row][i] *= factor;
    }
  }

  __device__ Sums look_up(const Token& token) const {
    Sums sums = {};
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const float q = token.query(row), k = token.key(row);
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        if (DELTA) sums.known[i] += k * rows[row][i];
        sums.recalled[i] += q * rows[row][i];
      }
      sums.kq += k * q;
      if (NORMALIZES) sums.kk += k * k;
      if (NORMALIZES) sums.qq += q * q;
    }
    return sums;
  }

  // Gives the token's output.
  __device__ Columns write(const Params& p, const Token& token, const Sums& sums) {
    const float k_factor = norm_factor(sums.kk), q_factor = norm_factor(sums.qq) * p.scale;
    const float step = SELECTIVE ? time_step(p, token.g[0][0], part.head) : 1.0f;
    const float weight = (DELTA ? strength(token.beta) : step) * k_factor;
    Columns output;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const float change = weight * (to_floats(token.v)[i] - k_factor * sums.known[i]);
      output[i] = q_factor * (sums.recalled[i] + sums.kq * change);
      if (SELECTIVE) output[i] += p.skips[part.head] * to_floats(token.v)[i];
#pragma unroll
      for (int row = 0; row < ROWS; ++row) rows[row][i] += token.key(row) * change;
    }
    return output;
  }
};

__device__ void store_output(const Params& p, Part part, int token, const Columns& columns) {
  if (part.has_columns()) store(p.out.row(token, part.head) + part.column, from_floats<T>(columns));
}

__device__ void clear_outputs(const Params& p, Part part, Span tokens) {
  for (int token = tokens.begin + part.group; token < tokens.end; token += GROUPS) {
    store_output(p, part, token, {});
  }
}

// Whether the chunked kernel has failed in any of the block's columns.
__device__ bool has_failures(const Params& p, int request, Part part) {
  const int first = part.column / STRIP * STRIP, end = min(first + STRIP, VALUE_DIM);
  bool has_any = false;
#pragma unroll 1
  for (int column = first; column < end; column += STRIP_COLUMNS) {
    has_any |= load_word<uint8_t>(p.failure(request, part.head, column));
  }
  return has_any;
}

// Memory is fastest with few, long and orderly reads in flight. So in a large batch a block brings
// one stretch of the state that is AHEAD blocks on into L2, and takes so much shared memory that
// few run at once. Only dense states come this way.
__device__ void prefetch_ahead(const Params& p) {
  constexpr int STRETCH = KEY_DIM * VALUE_DIM / STRIPS;
  const uint32_t block = blockIdx.x + AHEAD;
  if (threadIdx.x != 0 || block / (HEADS * STRIPS) >= p.num_requests) return;
  const Request request = p.request(block / (HEADS * STRIPS));
  if (request.slot < 0) return;
  const State* state = p.states.row(p.layer[0], request.slot, block / STRIPS % HEADS);
  prefetch_l2(state + block % STRIPS * STRETCH, STRETCH * sizeof(State));
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    delta_recurrent(const __grid_constant__ Params p) {
  const int index = blockIdx.x / (HEADS * STRIPS), head = blockIdx.x / STRIPS % HEADS;
  const uint32_t place = VALUE_MAJOR ? threadIdx.x / GROUPS : threadIdx.x % GROUP_THREADS;
  const int column = blockIdx.x % STRIPS * STRIP + place * VECTOR;
  const Part part{head, int(VALUE_MAJOR ? threadIdx.x % GROUPS : threadIdx.x / GROUP_THREADS),
                  column};
  release_next_kernel();
  wait_for_prior_kernel();

  if (index == p.num_requests) {  // one more, for the rows that no request has
    return p.cu_seqlens.for_each_gap([&](Span gap) { clear_outputs(p, part, gap); });
  }
  const Request request = p.request(index);
  if (request.tokens == 0) return;
  if (request.slot < 0) {
    return clear_outputs(p, part, {request.first_token, request.first_token + request.tokens});
  }
  bool is_own = true;
  if (p.is_chunked(request)) {
    if (!has_failures(p, index, part)) return;
    is_own = part.has_columns() && load_word<uint8_t>(p.failure(index, head, column));
  }

  Strip strip{part};
  Token next = load_token(p, part, request.first_token);
  if (!p.starts_from_zero(index)) strip.load_from(p, request.slot);
  if (AHEAD > 0) prefetch_ahead(p);
  for (int step = 0; step < request.tokens; ++step) {
    Token token = next;
    strip.decay(p, token);
    const Sums own = strip.look_up(token);
    if (step + 1 < request.tokens) next = load_token(p, part, request.first_token + step + 1);
    Sums sums = sum_over_groups(own, part, step);
#pragma unroll 1
    for (int tries = 0; SQUARES_MAY_OVERFLOW && tries < 2 && isinf(fmaxf(sums.kk, sums.qq));
         ++tries) {
      if (isinf(sums.kk)) shrink(token.k);
      if (isinf(sums.qq)) shrink(token.q);
      __syncthreads();
      sums = sum_over_groups(strip.look_up(token), part, step);
    }
    const Columns output = strip.write(p, token, sums);
    if (part.group == 0 && is_own) store_output(p, part, request.first_token + step, output);
    if (KEEPS_EACH && step < p.num_kept) {
      if (const int slot = p.slot(index, step); slot >= 0) strip.store_to(p, slot);
    }
  }
  if (!KEEPS_EACH && is_own) strip.store_to(p, request.slot);
}
