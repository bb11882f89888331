// The portable kernel's tiles: their sizes, their places in shared memory, and each warp's part.
//
// Constants: USES_TMA (whose swizzle the keys then have), MULTIPLIES_FP8 (q then stays in codes),
// RESULT_PASSES (1 or 2, in which a tile's rows of results go through shared memory).
#pragma once

#include "attention/channels.cuh"
#include "attention/holes.cuh"
#include "attention/nvfp4.cuh"
#include "attention/rotation.cuh"

constexpr int TILE_ROWS = QUERY_WARPS * FRAGMENT;
constexpr int RESULT_ROWS = TILE_ROWS / RESULT_PASSES;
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

template <int COLUMNS>
using KeyTile = TypeIf<USES_TMA, SharedTile<Cached, TILE_KEYS, COLUMNS, Swizzle::line_panels>,
                       HeadTile<Cached, TILE_KEYS, COLUMNS>>;

struct Stage {
  KeyTile<KEY_COLUMNS> k;
  KeyTile<VALUE_COLUMNS> v;
};

// ops/attention/portable.py has a bound on its size.
struct Inputs {
  union {
    HeadTile<T, TILE_ROWS, KEY_COLUMNS> q;
    HeadTile<Query, TILE_ROWS, KEY_COLUMNS> q_codes;
  };
  HeadTile<T, HAS_LATENT ? TILE_ROWS : 1, HAS_LATENT ? VALUE_COLUMNS : FRAGMENT> latent_q;
  Stage stages[STAGES];
  union {
    float k_scales[STAGES][HAS_KEY_SCALES ? TILE_KEYS : 1];
    GroupTable<TILE_KEYS, KEY_COLUMNS> k_groups[STAGES];
  };
  union {
    float v_scales[STAGES][HAS_KEY_SCALES ? TILE_KEYS : 1];
    GroupTable<TILE_KEYS, VALUE_COLUMNS> v_groups[STAGES];
  };
  Holes<WARP_KEYS, COPIED_KEYS> holes[STAGES][KEY_WARPS];
  float q_units[CONVERTS_QUERIES ? TILE_ROWS : 1];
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
  uint32_t row = warp % QUERY_WARPS * FRAGMENT;
  uint32_t key_warp = warp / QUERY_WARPS % KEY_WARPS;
  uint32_t key = key_warp * WARP_KEYS;
  uint32_t column = warp / (QUERY_WARPS * KEY_WARPS) % VALUE_WARPS * WARP_COLUMNS;

  __device__ int thread_row(int i) const { return row + threadIdx.x % WARP_SIZE / 4 + 8 * i; }
};
