// A QKV projection of a few tokens on the portable GEMM, whose epilogue is rope and the cache
// write.
//
// A rotation's partners lie half a head apart, and a tile is narrower than that. So the tiles take
// each head's rows of the weight in another order: VECTOR channels, then their partners. One thread
// finishes both. It rounds the product before it rotates, as it would be on its way through memory.
//
// Constants: those of the included files, KCode, VCode (element types), K_SCALING, V_SCALING,
// HEAD_DIM, Q_HEADS, KV_HEADS.

#include "common/ptx/sync.cuh"
#include "kv_cache/slots.cuh"
#include "linear/bands.cuh"
#include "linear/core.cuh"
#include "rope/rotation.cuh"

static_assert(OUT_VECTOR == 2 * VECTOR && !GATED);

using Stored = TypeIf<K_SCALING == Scaling::none, Out, uint8_t>;

struct Params {
  Problem problem;  // its `out` is null
  int split_steps;
  int early_tiles;
  Angles<Angle> angles;
  Slots slots;
  Rows<Out> q;  // [tokens, Q_HEADS, HEAD_DIM]
  Cache<Stored> keys;
  Cache<Stored> values;
};

// What a thread's outputs are of a head.
struct Channels {
  uint32_t head, pair;

  __device__ static Channels of(uint32_t output) {
    return {output / HEAD_DIM, output % HEAD_DIM / OUT_VECTOR * VECTOR};
  }
  __device__ bool have_partners() const { return ROTARY_DIM == HEAD_DIM || pair < PAIRS; }
  __device__ int start(int v) const { return vector_start(pair, v, have_partners()); }
};

struct PairedTile : Tile {
  __device__ static int feature(uint32_t output) {
    const Channels channels = Channels::of(output);
    return channels.head * HEAD_DIM + channels.start(output / VECTOR % 2) + output % VECTOR;
  }
};

__device__ Vector<float, VECTOR> rounded(const Vector<float, VECTOR>& values) {
  return to_floats(from_floats<Out>(values));
}

template <typename Code, Scaling KIND, typename Head>
__device__ void write_to_cache(Head head, int channel, const Vector<float, VECTOR>& values) {
  if (!head.exists) return;
  if constexpr (KIND == Scaling::none) {
    store(head.elements + channel, from_floats<Out>(values));
  } else {
    const float scale = KIND == Scaling::fixed ? head.scale(0) : 1.0f;
    store_channel_codes<Code, KIND>(head, channel, rounded(values), scale);
  }
}

__device__ void finish_channels(const Params& p, const PairedTile& tile, int tile_token, int output,
                                const Vector<float, OUT_VECTOR>& sums) {
  const Channels channels = Channels::of(output);
  const int token = tile.out_row(tile_token), head = channels.head;
  const bool is_query = head < Q_HEADS, is_value = head >= Q_HEADS + KV_HEADS;
  const PendingInteger slot_index = p.slots.of_token.fetch(token, !is_query);
  const Position position = p.angles.position_of(token);
  const Rotation rotation = p.angles.at(position, channels.have_partners() ? channels.pair : 0);
  const Slot slot = p.slots.locate(slot_index.get());

  const float factor = token_factor(p.problem, tile, tile_token);
  Vector<float, VECTOR> halves[2];
#pragma unroll
  for (int v = 0; v < 2; ++v) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const int feature = head * HEAD_DIM + channels.start(v) + i;
      halves[v][i] = finish(sums[v * VECTOR + i], factor, feature_factors(p.problem, 0, feature));
    }
    halves[v] = rounded(halves[v]);
  }
  if (!is_value && channels.have_partners())
    rotation.apply(halves[0], halves[1], p.angles.magnitude);

#pragma unroll
  for (int v = 0; v < 2; ++v) {
    const int channel = channels.start(v);
    if (is_query) {
      store(p.q.row(token, head) + channel, from_floats<Out>(halves[v]));
    } else if (is_value) {
      const auto place = p.values.head(slot, head - Q_HEADS - KV_HEADS);
      write_to_cache<VCode, V_SCALING>(place, channel, halves[v]);
    } else {
      write_to_cache<KCode, K_SCALING>(p.keys.head(slot, head - Q_HEADS), channel, halves[v]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    project_qkv(const __grid_constant__ Params p) {
  const PairedTile tile = {tile_in_bands(p.problem, p.split_steps)};
  WeightLoader weights = weight_loader(p.problem, tile);
  prefetch_weights(p.problem, tile, weights, p.early_tiles);
  wait_for_prior_kernel();

  multiply_tile<true>(p.problem, tile, weights);
  for_each_output(p.problem, tile, [&](int token, int output, const auto& sums) {
    finish_channels(p, tile, token, output, sums.parts[0]);
  });
}
