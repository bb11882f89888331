// The Hopper GEMM's shared memory. The stages get all that the rest leaves of SHARED_BYTES.
//
// Constants: SHARED_BYTES, METHOD (see products.cuh), STORES_PANELS, PANEL_TOKENS,
// PANEL_OUTPUTS.
#pragma once

#include "common/pipeline.cuh"
#include "linear/decode.cuh"
#include "linear/epilogue.cuh"
#include "linear/sm90/tiles.cuh"

constexpr int lowest_bit(int bits) { return bits & -bits; }
constexpr int smaller(int a, int b) { return a < b ? a : b; }

// One step's operands.
struct Stage {
  SharedTile<uint8_t, TILE_TOKENS, X_STEP_BYTES> x;
  SharedTile<uint8_t, TILE_FEATURES, WEIGHT_STEP_BYTES> weights;
};

// Part of one warp's results, on its way to TMA.
using Panel = SharedTile<uint16_t, PANEL_TOKENS, PANEL_OUTPUTS>;

// What the epilogue needs to know of each row of a tile. A scale that all features share is part of
// the tokens' factors.
constexpr bool HAS_FACTORS = HAS_BIAS || WeightFormat::IS_QUANTIZED || X_HAS_GLOBAL_PER_ROW;
constexpr bool FEATURES_DIFFER =
    HAS_BIAS || WEIGHT_HAS_GLOBAL_PER_ROW || WeightFormat::HAS_ROW_SCALES;
struct TileFactors {
  alignas(16) float tokens[HAS_FACTORS ? TILE_TOKENS : 1];
  alignas(16) FeatureFactors features[FEATURES_DIFFER ? TILE_FEATURES : 1];
};

// Scales that change along the depth come in chunks of several steps, so that helpers read runs of
// adjacent ones. Scattered reads would take cycles of shared memory from the tensor cores.
// A lossless weight has one chunk for all steps, with a word of its rows' headers in each group.
constexpr bool HAS_CHUNKS = XFormat::GROUP > 0 || WeightFormat::GROUP > 0 ||
                            WeightFormat::HAS_ZEROS || WeightFormat::IS_LOSSLESS;
constexpr int STEP_GROUPS = STEP_DEPTH / lowest_bit(WeightFormat::GROUP | STEP_DEPTH);
constexpr int CHUNK_GROUPS = 8;
constexpr int CHUNK_STEPS = WeightFormat::IS_LOSSLESS ? 1 << 16 : CHUNK_GROUPS / STEP_GROUPS;
constexpr int CHUNKS = 2;

// Where a group of the chunk that begins at `first_step` lies along the depth, or else the last.
__device__ inline int group_start(const Problem& problem, int first_step, int group) {
  return min(first_step * STEP_DEPTH + group * (STEP_DEPTH / STEP_GROUPS), problem.depth - 1);
}

// Promoted products take B in slices, to leave registers for the sums. So many SCALE_ROWS of the
// weight share a scale, except that if gated all gates have one and all ups another.
constexpr int SLICES =
    METHOD == Method::promoted || METHOD == Method::recoded ? ceil_div(B_ROWS, 128) : 1;
constexpr int SLICE_ROWS = B_ROWS / SLICES;
constexpr int SCALE_ROWS = lowest_bit(TILE_FEATURES | 128);
constexpr int WEIGHT_SCALES = GATED ? 2 : WeightFormat::GROUP > 0 ? TILE_FEATURES / SCALE_ROWS : 1;

// A word for each row of A, or of x if it is promoted. The four more words hold the weight's block
// scales, and put the groups that helpers write at once in different banks.
constexpr int CHUNK_ROWS =
    XFormat::IS_QUANTIZED && METHOD != Method::recoded ? TILE_TOKENS : TILE_FEATURES;
struct alignas(16) GroupWords {
  uint32_t rows[HAS_CHUNKS ? CHUNK_ROWS : 1];
  float weight_scales[4];
};

struct Chunk {
  GroupWords groups[HAS_CHUNKS ? CHUNK_GROUPS : 1];
};

// Each warp's sums are totalled in one of the blocks that split the depth. The others send theirs
// to its first stages, which it no longer needs: a cluster that splits has a single tile.
using Quad = Vector<Sum, 4>;
constexpr int THREAD_QUADS = SPLITS > 1 ? Sums::ENTRIES / 4 : 1;
struct Inbox {
  Quad sums[SPLITS > 1 ? SPLITS - 1 : 1][THREAD_QUADS][WARP_SIZE];
};
constexpr int INBOXES = ceil_div(CONSUMER_WARPS, SPLITS);

constexpr int at_least_one(int count) { return count > 0 ? count : 1; }

// A tile's results pass through spare panels, and those that find none through its last stage.
// So there are first as many stages as leave room for enough spare panels, then more of those.
constexpr int WARP_PANELS =
    STORES_PANELS ? 8 * TOKEN_GROUPS / PANEL_TOKENS * (8 * OUTPUT_GROUPS / PANEL_OUTPUTS) : 0;
constexpr int PANEL_SET_BYTES = CONSUMER_WARPS * sizeof(Panel);  // one for each warp
constexpr int PANELS_THAT_STAGE_FITS = sizeof(Stage) / PANEL_SET_BYTES;
constexpr int FEWEST_SPARE_PANELS = WARP_PANELS - smaller(WARP_PANELS, PANELS_THAT_STAGE_FITS);

constexpr int MAX_STAGES = 12;
constexpr int DEALS = 4;  // tiles of a grouped product that may be drawn and not yet begun
constexpr int BARRIER_BYTES = 384 + sizeof(Pipeline<DEALS>) + DEALS * sizeof(uint32_t);  // and gaps
constexpr int FREE_BYTES =
    SHARED_BYTES / 1024 * 1024 - sizeof(TileFactors) - CHUNKS * sizeof(Chunk) - BARRIER_BYTES;
constexpr int STAGES =
    smaller((FREE_BYTES - FEWEST_SPARE_PANELS * PANEL_SET_BYTES) / sizeof(Stage), MAX_STAGES);
constexpr int SPARE_PANELS =
    smaller((FREE_BYTES - STAGES * sizeof(Stage)) / PANEL_SET_BYTES, WARP_PANELS);
constexpr int STAGE_PANELS = WARP_PANELS - SPARE_PANELS;

constexpr bool HAS_HELPERS = HAS_FACTORS || GATHERS;
constexpr int WORKING_THREADS = CONSUMER_WARPS * WARP_SIZE + 1 + (HAS_HELPERS ? HELPERS : 0);

struct Shared {
  Stage stages[STAGES];
  alignas(1024) uint8_t spare_panels[at_least_one(SPARE_PANELS * PANEL_SET_BYTES)];
  TileFactors factors;
  Chunk chunks[CHUNKS];
  Pipeline<STAGES> stage_ring;
  Pipeline<CHUNKS> chunk_ring;
  Pipeline<1> factor_ring;
  Mbarrier inbox_filled[INBOXES];
  Pipeline<DEALS> deal_ring;
  uint32_t deals[DEALS];  // the numbers of the cluster's next tiles

  __device__ void init_barriers() {
    stage_ring.init(GATHERS ? 1 + HELPERS : 1, CONSUMER_WARPS * PEERS);
    for (int i = 0; SPLITS > 1 && i < INBOXES; ++i) inbox_filled[i].init(1);
    // Every thread arrives for itself: racecheck cannot follow one lane's arrival for its warp.
    chunk_ring.init(HELPERS, CONSUMER_WARPS * WARP_SIZE);
    factor_ring.init(HELPERS, CONSUMER_WARPS * WARP_SIZE);
    if (GROUPED) deal_ring.init(1, PEERS * WORKING_THREADS);
  }
};

static_assert(sizeof(Shared) <= SHARED_BYTES);
static_assert(SPLITS == 1 || INBOXES * sizeof(Inbox) <= (STAGES - 1) * sizeof(Stage));

__device__ inline Shared& shared() { return shared_memory<Shared>(); }
