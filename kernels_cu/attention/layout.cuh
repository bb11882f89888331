// The portable kernel's tiles: their sizes, their places in shared memory, and each warp's part.
//
// Constants: USES_TMA (whose swizzle the keys then have), MULTIPLIES_FP8 (q then stays in codes),
// RESULT_PASSES (1 or 2, in which the key warps' rows of results go through shared memory).
#pragma once

#include "attention/channels.cuh"
#include "attention/holes.cuh"
#include "attention/nvfp4.cuh"
#include "attention/rotation.cuh"
#include "common/pipeline.cuh"

constexpr int WARP_ROWS = SLABS * FRAGMENT;
constexpr int TILE_ROWS = QUERY_WARPS * WARP_ROWS;
// Without key warps, only a cluster's blocks stage their results.
constexpr int RESULT_ROWS = KEY_WARPS == 1 ? FRAGMENT : TILE_ROWS / RESULT_PASSES;
constexpr int TILE_KEYS = KEY_WARPS * WARP_KEYS;
constexpr int COLUMN_STEP = FRAGMENT * PACKING<Cached>;
constexpr int KEY_STEPS = HEAD_DIM > 0 ? ceil_div(HEAD_DIM, COLUMN_STEP) : 1;  // no tile is empty
constexpr int KEY_COLUMNS = HAS_ROPE ? 2 * PAIRS : KEY_STEPS * COLUMN_STEP;
constexpr int WARP_COLUMNS = ceil_div(ceil_div(VALUE_DIM, COLUMN_STEP), VALUE_WARPS) * COLUMN_STEP;
constexpr int VALUE_COLUMNS = VALUE_WARPS * WARP_COLUMNS;
constexpr int COPIED_KEYS = TILE_KEYS / (THREADS / WARP_SIZE);  // of a tile, by each warp
constexpr bool WIDENS = sizeof(Cached) == 1;
static_assert(THREADS == QUERY_WARPS * KEY_WARPS * VALUE_WARPS * WARP_SIZE);

// A decode's keys are read once. Evicting them first is 1% faster on an H100, though up to 14%
// slower where many requests share most of their pages. With two passes, a prefill has key warps
// too.
constexpr bool IS_DECODE = KEY_WARPS > 1 && (QUERY_WARPS == 1 || RESULT_PASSES == 1);

// What the two products multiply. Codes widen to float16 in the fewest instructions.
using Key = TypeIf<WIDENS, float16, T>;
using Weight = TypeIf<WIDENS && !SCALES_EACH_VALUE, float16, T>;
constexpr bool CONVERTS_QUERIES = (!is_same<Key, T> || K_BY_CHANNEL) && !MULTIPLIES_FP8;

// Rows of half a line are not padded, and half as many threads copy each.
constexpr int HALF_LINE_COLUMNS = LINE_BYTES / 2 / sizeof(Cached) * PACKING<Cached>;
constexpr bool HAS_HALF_LINES =
    HEAD_DIM == HALF_LINE_COLUMNS && VALUE_DIM == HALF_LINE_COLUMNS && VALUE_COLUMNS == VALUE_DIM &&
    KV_VECTOR * sizeof(Cached) == CHUNK_BYTES && COPIED_KEYS >= 8 && !USES_TMA && !HAS_ROPE;
constexpr Swizzle KEY_SWIZZLE = USES_TMA         ? Swizzle::line_panels
                                : HAS_HALF_LINES ? Swizzle::panels
                                                 : Swizzle::rows;

template <int COLUMNS>
using KeyTile = SharedTile<Cached, TILE_KEYS, COLUMNS / PACKING<Cached>, KEY_SWIZZLE>;

// What each warp leaves for the other SCORE_WARPS: four of a lane's scores at a time.
using PartialScores = Vector<float, 4>[THREADS / WARP_SIZE][SLABS * WARP_KEYS / 8][WARP_SIZE];

struct Stage {
  KeyTile<KEY_COLUMNS> k;
  KeyTile<VALUE_COLUMNS> v;
};

// ops/attention/tiles.py has a bound on its size.
struct Inputs {
  Stage stages[STAGES];
  union {
    HeadTile<T, TILE_ROWS, KEY_COLUMNS> q;
    HeadTile<Query, TILE_ROWS, KEY_COLUMNS> q_codes;
  };
  HeadTile<T, HAS_LATENT ? TILE_ROWS : 1, HAS_LATENT ? VALUE_COLUMNS : FRAGMENT> latent_q;
  union {
    float k_scales[STAGES][HAS_KEY_SCALES ? TILE_KEYS : 1];
    GroupTable<TILE_KEYS, KEY_COLUMNS> k_groups[STAGES];
  };
  union {
    float v_scales[STAGES][HAS_KEY_SCALES ? TILE_KEYS : 1];
    GroupTable<TILE_KEYS, VALUE_COLUMNS> v_groups[STAGES];
  };
  TypeIf<(SCORE_WARPS > 1), PartialScores, char> partial_scores;
  Holes<WARP_KEYS, COPIED_KEYS> holes[STAGES][KEY_WARPS];
  float q_units[CONVERTS_QUERIES ? TILE_ROWS : 1];
  TypeIf<USES_TMA, Pipeline<2 * STAGES>, char> pipeline;  // here, it fills the swizzle's padding
  Rotation rotation;
  ChannelTable<K_BY_CHANNEL ? KEY_COLUMNS : 1> k_channels;
  ChannelTable<V_BY_CHANNEL ? VALUE_COLUMNS : 1> v_channels;
};

struct Results {
  alignas(16) float values[KEY_WARPS][RESULT_ROWS][VALUE_COLUMNS + 8];  // padded against conflicts
  Mass masses[KEY_WARPS][RESULT_ROWS];
};

union Buffers {
  Inputs inputs;
  Results results;
};

// Where this warp's part of a tile begins.
struct WarpPlace {
  uint32_t warp = threadIdx.x / WARP_SIZE;
  uint32_t row = warp % QUERY_WARPS * WARP_ROWS;
  uint32_t key_warp = warp / QUERY_WARPS % KEY_WARPS;
  uint32_t key = key_warp * WARP_KEYS;
  uint32_t value_warp = warp / (QUERY_WARPS * KEY_WARPS) % VALUE_WARPS;
  uint32_t column = value_warp * WARP_COLUMNS;

  __device__ WarpPlace of_slab(int slab) const { return {warp, row + slab * FRAGMENT}; }
  __device__ int thread_row(int i) const { return row + threadIdx.x % WARP_SIZE / 4 + 8 * i; }
};
