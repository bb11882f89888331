// What the Hopper kernel's producers and consumers share: parameters, buffers and barriers.
#pragma once

#include "attention/channels.cuh"
#include "attention/holes.cuh"
#include "attention/nvfp4.cuh"
#include "attention/sm90/queues.cuh"
#include "common/pipeline.cuh"
#include "common/ptx/tma.cuh"
#include "common/warpgroup_mma.cuh"

constexpr int PRODUCER_WARPS = WARPGROUP_SIZE / WARP_SIZE;
constexpr int CONSUMERS = 2;
constexpr int CONSUMER_WARPS = CONSUMERS * PRODUCER_WARPS;
constexpr int WARP_ROWS = TILE_ROWS / CONSUMER_WARPS;
constexpr int VALUE_WARPS = 2;
constexpr int VALUE_WARP_KEYS = TILE_KEYS / VALUE_WARPS;
constexpr int KV_STAGES = 2;  // a third was no faster on an H100
static_assert(THREADS == (1 + CONSUMERS) * WARPGROUP_SIZE && TILE_ROWS == CONSUMERS * WGMMA_M);

constexpr int KEY_BYTES = HEAD_DIM * sizeof(Query);
constexpr int VALUE_BYTES = VALUE_DIM * sizeof(Query);
constexpr int PANEL_CHANNELS = LINE_BYTES / sizeof(Query);
constexpr int VALUE_COLUMNS = ceil_div(VALUE_DIM, PANEL_CHANNELS) * PANEL_CHANNELS;

// wgmma takes an 8-bit operand only with its rows along the sum, so FP8 values are transposed.
constexpr bool MULTIPLIES_FP8 = sizeof(Query) == 1;
static_assert(!MULTIPLIES_FP8 || TILE_KEYS == LINE_BYTES);
constexpr int TRANSPOSED_ROWS = VALUE_COLUMNS + 8;  // the last ones hold 1

// Quantized keys and values for a 16-bit q are widened on their way to a stage. Codes become
// float16 in the fewest instructions, but weights that carry their values' scales may need
// bfloat16's range.
constexpr bool WIDENS = sizeof(Cached) < sizeof(Query);
using Key = TypeIf<WIDENS, float16, Query>;  // what q and k are multiplied as
using Weight = TypeIf<WIDENS && !SCALES_EACH_VALUE, float16, Query>;  // and weights and v

// A tile's scales and holes are written only once the consumers have come to the third tile before
// it, so their place needs no release.
constexpr int NOTE_STAGES = HAS_KEY_SCALES || IS_PAGED ? 4 : 1;

// Of so many keys, how many a warp gathers at a time.
template <int KEYS>
constexpr int GATHERED_KEYS = KEYS % WARP_SIZE == 0 ? WARP_SIZE : WARP_SIZE / 2;

// More than the producers can be ahead of the consumers, so a piece's place needs no release.
constexpr int PIECES_KEPT = 8;

struct Params {
  TensorMap k_map;
  TensorMap v_map;
  Problem problem;
  Queues work;
  Splits splits;
  KeyAndValueGroups groups;
};

// Rows of bytes, since the types in them change on the way. Past ROW_BYTES they hold zeros.
template <int ROWS, int ROW_BYTES>
using Panels = SharedTile<uint8_t, ROWS, ROW_BYTES, Swizzle::line_panels>;

using QueryPanels = Panels<TILE_ROWS, KEY_BYTES>;
using KeyPanels = Panels<TILE_KEYS, KEY_BYTES>;
using ValuePanels = Panels<TILE_KEYS, VALUE_BYTES>;
using ValueOperand =
    Panels<MULTIPLIES_FP8 ? TRANSPOSED_ROWS : TILE_KEYS, MULTIPLIES_FP8 ? TILE_KEYS : VALUE_BYTES>;

// Where keys and values land, if not in their stage. The kind also sets the producers' roles.
struct Unstaged {
  __device__ void init() {}
};

struct Untransposed {
  ValuePanels v[KV_STAGES];
  Pipeline<KV_STAGES> pipeline;

  __device__ void init() { pipeline.init(WARP_SIZE, VALUE_WARPS * WARP_SIZE); }
};

// A third buffer was no faster on an H100. Widening within the stages was 6% slower.
struct Unwidened {
  Panels<TILE_KEYS, HEAD_DIM / PACKING<Cached>> k[1];
  Panels<TILE_KEYS, VALUE_DIM / PACKING<Cached>> v[1];
  Pipeline<1> k_pipeline;  // a filled buffer also announces the tile's notes
  Pipeline<1> v_pipeline;
  // NVFP4's scales come with the keys, while the values of the tile before may still be widening.
  GroupTable<TILE_KEYS, KeyPanels::PANELS * PANEL_CHANNELS> k_groups[2];
  GroupTable<TILE_KEYS, VALUE_COLUMNS> v_groups[2];

  __device__ void init() {
    k_pipeline.init((HAS_KEY_SCALES || IS_NVFP4 ? 2 : 1) * WARP_SIZE, VALUE_WARPS * WARP_SIZE);
    v_pipeline.init(WARP_SIZE, VALUE_WARPS * WARP_SIZE);
  }
};

using Staging = TypeIf<MULTIPLIES_FP8, Untransposed, TypeIf<WIDENS, Unwidened, Unstaged>>;

using TileHoles = Holes<TILE_KEYS, GATHERED_KEYS<TILE_KEYS>>;

// What the consumers need to know of a tile's keys.
struct KeyNotes {
  alignas(8) float k_scales[HAS_KEY_SCALES ? TILE_KEYS : 1];
  alignas(8) float v_scales[HAS_KEY_SCALES ? TILE_KEYS : 1];
  TileHoles holes;
};

// The weights' product with these is their sum, as they were rounded.
using Ones = Panels<8, TILE_KEYS * sizeof(Weight)>;

struct Shared {
  QueryPanels q[Q_STAGES];
  KeyPanels k[KV_STAGES];
  ValueOperand v[KV_STAGES];
  uint8_t results[CONSUMER_WARPS][8 * VALUE_COLUMNS * sizeof(T)];
  Staging staging;
  KeyNotes notes[NOTE_STAGES];
  alignas(16) uint64_t gathered_rows[WARPGROUP_SIZE];  // their addresses
  HeadPiece pieces[PIECES_KEPT];
  Pipeline<PIECES_KEPT> piece_pipeline;  // to the warps that copy keys and values
  Mbarrier piece_wanted;
  Pipeline<Q_STAGES> q_pipeline;  // a filled stage also announces the next piece
  Pipeline<KV_STAGES> k_pipeline;
  Pipeline<KV_STAGES> v_pipeline;
  TypeIf<V_HAS_ZEROS, Ones, SharedTile<uint8_t, 1, CHUNK_BYTES>> ones;
};

// Tells the compiler that the lanes agree on a value. Branches on such values let it keep stages
// and descriptors in uniform registers.
__device__ inline int uniform(int value) { return __shfl_sync(FULL_WARP, value, 0); }
__device__ inline Span uniform(Span span) { return {uniform(span.begin), uniform(span.end)}; }

// Which row of the tile a consumer's thread has as its first or second.
__device__ inline int thread_row(int warp, int i) {
  return warp * WARP_ROWS + lane_index() / ROW_LANES + 8 * i;
}
