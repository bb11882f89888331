// What the roles of the Hopper MLA kernels share: parameters, buffers and barriers.
//
// Constants: KEEPS_CODES (in shared memory, as mla_fp8_sm90.cu does).
#pragma once

#include "attention/holes.cuh"
#include "attention/packed_rows.cuh"
#include "attention/schedule.cuh"
#include "attention/softmax.cuh"
#include "attention/tiles.cuh"
#include "common/pipeline.cuh"
#include "common/ptx/tma.cuh"
#include "common/warpgroup_mma.cuh"

constexpr int TILE = 64;  // rows, keys, and columns of a panel
constexpr int PIECE_ROWS = ROW_PEERS * TILE;
constexpr int STAGES = KEEPS_CODES ? 4 : 2;
constexpr int FOLLOWERS = KEEPS_CODES ? 2 : 1, HANDOVERS = KEEPS_CODES ? 2 : 1;
constexpr int LATENT_PANELS = VALUE_DIM / TILE;
constexpr int PANELS = LATENT_PANELS + HEAD_DIM / TILE;
constexpr int GROUP_WARPS = WARPGROUP_SIZE / WARP_SIZE;
constexpr int WARP_KEYS = TILE / GROUP_WARPS;
constexpr int HALF = VALUE_DIM / 2;
constexpr int WARP_CHANNELS = HALF / GROUP_WARPS;  // of a follower, if it KEEPS_CODES
constexpr int STEPS = TILE / FRAGMENT;             // products that a panel's rows or columns take
constexpr bool WIDENS = (sizeof(Cached) == 1 && !KEEPS_CODES) || HAS_PACKED_ROWS;
// Of a warp, that give a buffer of keys back to one block. Each has read scales for itself.
constexpr int RELEASING_LANES = HAS_KEY_SCALES ? WARP_SIZE : 1;
static_assert((HEAD_DIM == TILE || HEAD_DIM == 0) && HALF % TILE == 0);
static_assert(THREADS == (2 + FOLLOWERS) * WARPGROUP_SIZE);

__device__ inline int group_thread() { return threadIdx.x % WARPGROUP_SIZE; }

__device__ inline int first_block_row() { return blockIdx.x % ROW_PEERS * TILE; }

// Of a consumer's two, in the piece.
__device__ inline int thread_row(int i) {
  return first_block_row() + group_thread() / WARP_SIZE * FRAGMENT + lane_index() / ROW_LANES +
         8 * i;
}

// The latent columns, then any rotary ones. A panel of T has the layout of a portable tile.
struct Panels {
  using Tile = SharedTile<T, TILE, PANELS * TILE>;
  using Panel = TypeIf<KEEPS_CODES, SharedTile<Cached, TILE, TILE>, HeadTile<T, TILE, TILE>>;

  alignas(Tile) Panel panels[PANELS];

  __device__ const Tile& tile() const { return reinterpret_cast<const Tile&>(panels); }
};

// From each thread of the scorer to the follower's thread with the same rows.
struct Handover {
  Fragment weights[STEPS][WARPGROUP_SIZE];
  PerRow factors[WARPGROUP_SIZE];  // of the sums so far

  // A piece's last handover has no weights. Each warp then has two stretches of their room.
  __device__ uint8_t* staging(int half, int turn) {
    return reinterpret_cast<uint8_t*>(&weights[2 * half + turn][group_thread() - lane_index()]);
  }
};

// The same where it KEEPS_CODES, for followers that each have all rows.
struct TileHandovers {
  SharedTile<float16, TILE, TILE> weights[HANDOVERS];
  float factors[HANDOVERS][TILE];
  Vector<uint8_t, GROUP_WARPS> shrinks[HANDOVERS];  // whether any factor of a warp's rows is not 1
  Mass masses[HANDOVERS][TILE];                     // in a piece's last handover
  // For each following warp, 8 rows of its results. Padded against bank conflicts.
  alignas(CHUNK_BYTES) T staged[FOLLOWERS * GROUP_WARPS][8][WARP_CHANNELS + 8];
};

// A key peer's results, for the others to read.
struct Part {
  float values[TILE][VALUE_DIM + 8];  // padded against bank conflicts
  Mass masses[TILE];
};

struct Params {
  TensorMap k_map;
  TensorMap v_map;
  Problem problem;
  Splits splits;
  int tile_parts;  // see Stretch
};

struct Shared {
  Panels queries;
  union {
    Panels keys[STAGES];
    Part part;
  };
  float key_scales[STAGES][TILE];
  Holes<TILE, WARP_KEYS> holes[STAGES];
  TypeIf<KEEPS_CODES, TileHandovers, Handover> handover;
  Pipeline<1> query_pipeline;
  Pipeline<STAGES> key_pipeline;
  Pipeline<HANDOVERS> handover_pipeline;
  ShareSearch search;
  Share share;
};
