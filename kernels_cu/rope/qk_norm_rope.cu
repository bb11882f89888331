// All that lies between a QKV projection and attention. Each head of q and k is RMS-normalized if
// its side has a weight, and rotated. Then a head goes to its side's output and cache, if any.
//
// ROW_THREADS lanes hold a head, and take THREAD_HEADS adjacent ones of a token, so that they find
// its angles and its slot once. All lanes of a warp work on the same heads, of different tokens.
// Memory bounds the speed; with few tokens, the wait for a position and then for its table row.
//
// Constants: Weight, KCode, VCode (element types), K_SCALING, V_SCALING, HAS_NORM, HAS_CACHE,
// HEAD_DIM, Q_HEADS, K_HEADS, V_HEADS, THREAD_HEADS, and those of the included files.

#include "common/ptx/sync.cuh"
#include "kv_cache/cache_head.cuh"
#include "norm/statistics.cuh"
#include "rope/rotation.cuh"

enum SideName { Q, K, V };

constexpr int K_START = Q_HEADS / THREAD_HEADS;  // in groups of THREAD_HEADS heads
constexpr int V_START = K_START + K_HEADS / THREAD_HEADS;
constexpr int GROUPS = V_START + V_HEADS / THREAD_HEADS;
constexpr int WARP_TOKENS = WARP_SIZE / ROW_THREADS;
constexpr int ROTATIONS = ceil_div(PAIRS / VECTOR, ROW_THREADS);  // per lane

using Stored = TypeIf<K_SCALING == Scaling::none, T, uint8_t>;

struct Side {
  Rows<const T> input;  // [tokens, heads, HEAD_DIM]
  Rows<T> output;
  const Weight* weight;
  Cache<Stored> cache;
};

struct Params {
  Side sides[3];
  Angles<Angle> angles;
  Slots slots;
  int num_tokens;
  float eps;
  float weight_offset;
};

// A lane's vectors come in twos: the partners in a rotation, or neighbours past ROTARY_DIM.
struct PairedColumns {
  bool exist;

  __device__ static int pair(int turn) {
    return (turn * ROW_THREADS + threadIdx.x % ROW_THREADS) * VECTOR;
  }
  __device__ static bool rotates(int turn) { return ROTARY_DIM == TILE || pair(turn) < PAIRS; }

  __device__ int operator[](int v) const {
    return vector_start(pair(v / 2), v % 2, rotates(v / 2));
  }
  __device__ bool has(int v) const { return exist && (HEAD_DIM == TILE || (*this)[v] < HEAD_DIM); }
};

// `in_units` is for heads whose squares leave the range of float32.
enum class Norm { none, plain, in_units };

__device__ float mean_square(const Tile<float>& head, float eps) {
  return reduce_lanes<ROW_THREADS>(sum_of_squares(head), Sum{}) * (1.0f / HEAD_DIM) + eps;
}

// Without branches, so that the heads' reductions overlap. Gives whether any head needs a unit.
template <Norm NORM>
__device__ bool transform(const Params& p, Tile<T> (&heads)[THREAD_HEADS],
                          const Tile<Weight>& weight, const Rotation (&rotations)[ROTATIONS]) {
  bool is_off = false;
#pragma unroll
  for (int h = 0; h < THREAD_HEADS; ++h) {
    Tile<float> x = convert_tile<float>(heads[h]);
    if (NORM != Norm::none) {
      float square = mean_square(x, p.eps);
      if (NORM == Norm::in_units) {
        const float unit = unit_for(square);
        x = in_unit(x, unit);
        square = mean_square(x, p.eps * unit * unit);
      }
      is_off |= needs_unit(square);
      x = scaled(x, rsqrtf(square), weight, p.weight_offset);
    }
#pragma unroll
    for (int turn = 0; turn < ROTATIONS; ++turn) {
      if (!PairedColumns::rotates(turn)) break;
      rotations[turn].apply(x.vectors[2 * turn], x.vectors[2 * turn + 1], p.angles.magnitude);
    }
    heads[h] = convert_tile<T>(x);
  }
  return is_off && NORM == Norm::plain && !is_same<T, float16>;
}

__device__ void write_to_cache(SideName name, CacheHead<Stored> head, PairedColumns columns,
                               const Tile<T>& tile) {
  if (name == K || (is_same<KCode, VCode> && K_SCALING == V_SCALING)) {
    store_head<KCode, K_SCALING>(head, columns, tile);
  } else {
    store_head<VCode, V_SCALING>(head, columns, tile);
  }
}

// Gives false, with nothing written, if a head of the warp needs a unit.
template <Norm NORM>
__device__ __forceinline__ bool process_heads(const Params& p, uint32_t block) {
  const uint32_t warp = block * (THREADS / WARP_SIZE) + threadIdx.x / WARP_SIZE;
  const int group = warp % GROUPS;
  const uint32_t own_token = warp / GROUPS * WARP_TOKENS + threadIdx.x % WARP_SIZE / ROW_THREADS;
  const PairedColumns columns = {own_token < p.num_tokens};
  const uint32_t token = columns.exist ? own_token : 0;  // spare lanes stay for the shuffles
  const SideName name = group < K_START ? Q : group < V_START ? K : V;
  const int first_head = (group - (name == Q ? 0 : name == K ? K_START : V_START)) * THREAD_HEADS;
  const Side& side = p.sides[name];
  const bool is_normalized = HAS_NORM && side.weight, is_cached = HAS_CACHE && name != Q;
  const T* input = computed_once(side.input.row(token, first_head));
  if (NORM == Norm::plain) {
    release_next_kernel();
    prefetch_tile(side.weight, PairedColumns{is_normalized && own_token == 0});
    wait_for_prior_kernel();
  }

  Tile<T> heads[THREAD_HEADS];
#pragma unroll
  for (int h = 0; h < THREAD_HEADS; ++h) {
    heads[h] = load_tile(input + h * side.input.strides[1], columns);
  }
  const Tile<Weight> weight = load_tile(side.weight, PairedColumns{is_normalized});
  const PendingInteger slot_index = p.slots.of_token.fetch(token, is_cached);
  const Position position = p.angles.position_of(token);
  Rotation rotations[ROTATIONS];
#pragma unroll
  for (int turn = 0; turn < ROTATIONS; ++turn) {
    rotations[turn] = p.angles.at(position, columns.rotates(turn) ? columns.pair(turn) : 0);
  }
  const CacheSlot slot =
      HAS_CACHE ? p.slots.locate(columns.exist ? slot_index.get() : -1) : CacheSlot{};

  if (is_normalized) {
    if (__any_sync(FULL_WARP, transform<NORM>(p, heads, weight, rotations))) return false;
  } else if (name != V) {
    transform<Norm::none>(p, heads, weight, rotations);
  }
  if (side.output) {
    T* output = side.output.row(token, first_head);
#pragma unroll
    for (int h = 0; h < THREAD_HEADS; ++h) {
      store_tile(output + h * side.output.strides[1], columns, heads[h]);
    }
  }
  if (is_cached) {
#pragma unroll
    for (int h = 0; h < THREAD_HEADS; ++h) {
      write_to_cache(name, side.cache.head(slot, first_head + h), columns, heads[h]);
    }
  }
  return true;
}

// With many tokens, the rare second pass spills so that the first keeps its occupancy: 9% on an
// H200. 0 leaves the registers to the compiler.
constexpr bool IS_STREAMING = THREAD_HEADS == 4 && sizeof(Tile<T>) <= 16;
constexpr int MIN_BLOCKS = HAS_NORM && IS_STREAMING ? 9 : 0;

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    qk_norm_rope(const __grid_constant__ Params p) {
  if (process_heads<Norm::plain>(p, blockIdx.x)) return;
  process_heads<Norm::in_units>(p, computed_once(blockIdx.x));  // afresh, to keep no registers
}
