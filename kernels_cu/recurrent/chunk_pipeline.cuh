// The rule of problem.cuh on tensor cores, a chunk of tokens at a time; chunk.cuh has the formulas.
//
// A block takes some columns of one head's state through whole requests. Each of STAGES warps owns
// a Chunk in shared memory: it fills that with every STAGES-th chunk, and later writes its outputs.
// Each of STATE_WARPS warps holds 16 columns of the state in its accumulators, transposed, and goes
// through all chunks in order. Only the inputs, outputs and failures touch global memory. With few
// requests the chain of products in a state warp bounds the speed, and with many, memory.
//
// Constants: those of problem.cuh, STATE_WARPS, STAGES.
#pragma once

#include "common/prefetch.cuh"
#include "common/ptx/sync.cuh"
#include "recurrent/chunk_prepare.cuh"

constexpr int HEAD_BLOCKS = VALUE_DIM / BLOCK_COLUMNS;
static_assert(VALUE_DIM % BLOCK_COLUMNS == 0 && KEY_DIM % FRAGMENT == 0 &&
              FRAGMENT == STRIP_COLUMNS);

struct Shared {
  Chunk stages[STAGES];
};

// What a stage's own warp tells the state warps, and what they tell it.
enum class Event { filled, used };
static_assert(STAGES >= 2 && 2 * STAGES <= 16);

constexpr int STAGE_THREADS = (STATE_WARPS + 1) * WARP_SIZE;

__device__ void announce(Event event, int stage) {
  barrier_arrive(2 * stage + int(event), STAGE_THREADS);
}
__device__ void await(Event event, int stage) {
  barrier_sync(2 * stage + int(event), STAGE_THREADS);
}

// The requests that are chunked are dealt out in turn along the grid's second axis.
template <typename Function>
__device__ void for_own_requests(const Params& p, Function visit) {
  int until_own = blockIdx.y;
  for (int first = 0; first < p.num_requests; first += WARP_SIZE) {
    const int index = first + lane_index();
    const Request own = index < p.num_requests ? p.request(index) : Request{};
    for (uint32_t left = __ballot_sync(FULL_WARP, p.is_chunked(own)); left; left &= left - 1) {
      if (until_own-- > 0) continue;
      until_own = gridDim.y - 1;
      const int lane = __ffs(left) - 1;
      const auto share = [=](int value) { return __shfl_sync(FULL_WARP, value, lane); };
      visit(first + lane, Request{share(own.first_token), share(own.tokens), share(own.slot)});
    }
  }
}

// S^T: rows are the warp's value columns, and columns are key channels.
struct Strip {
  Accumulator<KEY_DIM> state = {};
  uint32_t probe = 0;  // a pair of T: zeros, until an output is not finite
  float strength = 0;  // of what the state holds, which counts in the unit around this

  __device__ Unit unit() const { return Unit::around(strength); }

  // Takes a state as it was stored into its unit. By the whole warp.
  __device__ void choose_unit() {
    if (!HAS_UNITS) return;
    strength = largest_magnitude(state);
#pragma unroll
    for (float& entry : state.entries) entry = entry / unit();
  }

  // Moves on to the unit that the state will have after the chunk.
  __device__ Conversions change_unit(const Chunk& chunk) {
    if (!HAS_UNITS) return {};
    const Unit old = unit();
    strength = strength * (PER_CHANNEL ? 1.0f : chunk.decay[0]) + chunk.strength;
    return {old, old / chunk.output_unit, old / unit(), Unit::around(chunk.strength) / unit(),
            chunk.output_unit};
  }

  __device__ Fragment watch(const Fragment& outputs) {
#pragma unroll
    for (int i = 0; i < 4; ++i) probe = fma_pair<T>(outputs[i], 0, probe);
    return outputs;
  }

  // Whether the state and all outputs so far are finite. By the whole warp.
  __device__ bool is_finite() const {
    const float2 pair = unpack_pair<T>(probe);
    float zero = pair.x + pair.y;
#pragma unroll
    for (int i = 0; i < state.ENTRIES; ++i) zero = fmaf(state[i], 0.0f, zero);
    return __all_sync(FULL_WARP, zero == 0.0f);
  }

  // Whether keys and values were too small for float16 to hold their products, which a large query
  // would show. By the whole warp.
  __device__ bool has_underflowed() const {
    if (!HAS_UNITS || NORMALIZES) return false;
    const float largest = largest_magnitude(state);
    return 0.0f < largest && largest < 0x1p-13f;
  }

  // Calls `visit(entry in registers, entry in memory)`.
  template <typename Element, typename Function>
  __device__ void pair_up(Element* head, int64_t stride, int first_column, Function visit) {
    Element* strip = head + (VALUE_MAJOR ? first_column * stride : first_column);
#pragma unroll
    for (int e = 0; e < state.ENTRIES; ++e) {
      const int key = state.column(e), column = state.row(e);
      visit(state[e], VALUE_MAJOR ? strip + column * stride + key : strip + key * stride + column);
    }
  }

  __device__ void decay(const Chunk& chunk, Unit conversion) {
#pragma unroll
    for (int step = 0; step < KEY_SQUARES; ++step) {
      Square& part = state.part(step);
      part = PER_CHANNEL ? part * (by_column(chunk.decay + step * FRAGMENT) * conversion)
                         : part * (chunk.decay[0] * conversion);
    }
  }
};

// The kernel's file has these two. The first takes the state past a chunk, and leaves the outputs
// in it. The second goes between filling a chunk and handing it over.
__device__ void advance(Strip& strip, Chunk& chunk, int warp, float scale);
__device__ void publish_chunk();

__device__ void prefetch_state(const Params& p, int slot, Place place) {
  const int64_t layer = p.layer[0];
#pragma unroll 1
  for (int row = lane_index(); row < (VALUE_MAJOR ? BLOCK_COLUMNS : KEY_DIM); row += WARP_SIZE) {
    if constexpr (VALUE_MAJOR) {
      prefetch_row<KEY_DIM>(p.states.row(layer, slot, place.head, place.first_column + row));
    } else {
      prefetch_row<BLOCK_COLUMNS>(p.states.row(layer, slot, place.head, row) + place.first_column);
    }
  }
}

__device__ void write_outputs(const Params& p, Chunk& chunk, Place place) {
  if (place.tokens_left == 0) return;
  T* out = p.out.row(place.first_token, place.head) + place.first_column;
  chunk.values.copy_out(out, p.out.strides[0], place.tokens_left);
}

__device__ void serve_stage(const Params& p, int own_stage, int head, int first_column) {
  Chunk* stages = shared_memory<Shared>().stages;
  stages[own_stage].mixing.put(TO_WRITES, 1, {});  // above the diagonal
  stages[own_stage].mixing.put(TO_OUTPUTS, 1, {});
  Place finished{head, first_column, 0, 0};  // whose outputs are still in the stage
  int first_stage = 0;                       // of the next request
  for_own_requests(p, [&](int index, Request request) {
    const int chunks = ceil_div(request.tokens, CHUNK);
    for (int i = (own_stage + STAGES - first_stage) % STAGES; i < chunks; i += STAGES) {
      // Were the stage known to stay the same, every address in it would take up a register.
      Chunk& chunk = stages[computed_once(own_stage)];
      const int done = i * CHUNK;
      const Place place{head, first_column, request.first_token + done, request.tokens - done};
      if (i == 0 && !p.starts_from_zero(index)) prefetch_state(p, request.slot, place);
      fetch_keys(p, chunk, place);
      const TokenGates gates(p, place);
      write_outputs(p, chunk, finished);  // while those are on their way
      prepare_chunk(p, chunk, place, gates);
      publish_chunk();
      announce(Event::filled, own_stage);
      await(Event::used, own_stage);
      finished = place;
    }
    first_stage = (first_stage + chunks) % STAGES;
  });
  write_outputs(p, stages[own_stage], finished);
}

__device__ void carry_state(const Params& p, int warp, int head, int column) {
  int stage = 0;
  for_own_requests(p, [&](int index, Request request) {
    Strip strip;
    if (!p.starts_from_zero(index)) {
      strip.pair_up(p.states.row(p.layer[0], request.slot, head), p.states.strides[3], column,
                    [](float& held, const State* stored) { held = load_float(stored); });
      strip.choose_unit();
    }
    for (int left = request.tokens; left > 0; left -= CHUNK, stage = (stage + 1) % STAGES) {
      await(Event::filled, stage);
      advance(strip, shared_memory<Shared>().stages[stage], warp, p.scale);
      announce(Event::used, stage);
    }
    const bool has_failed = !strip.is_finite() || strip.has_underflowed();
    if (lane_index() == 0) store_word(p.failure(index, head, column), uint8_t(has_failed));
    if (has_failed) return;
    const auto put = [unit = strip.unit()](float held, State* stored) {
      store_word(stored, from_float<State>(held * unit));
    };
    strip.pair_up(p.new_states.row(p.layer[0], request.slot, head), p.new_states.strides[3], column,
                  put);
  });
}

__device__ void run_chunks(const Params& p) {
  const int head = blockIdx.x / HEAD_BLOCKS;
  const int first_column = blockIdx.x % HEAD_BLOCKS * BLOCK_COLUMNS;
  const int warp = __shfl_sync(FULL_WARP, threadIdx.x / WARP_SIZE, 0);
  if (warp < STATE_WARPS) {
    carry_state(p, warp, head, first_column + warp * FRAGMENT);
  } else {
    serve_stage(p, warp - STATE_WARPS, head, first_column);
  }
  release_next_kernel();
}
