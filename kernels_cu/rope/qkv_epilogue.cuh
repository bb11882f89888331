// Rope and the cache write, as the epilogue of a QKV projection.
//
// A rotation's partners lie half a head apart, and a block may have fewer outputs than that. So the
// blocks take each head's rows of the weight in another order: VECTOR channels, then their
// partners. One thread finishes both. It rounds the product before it rotates, as it would be on
// its way through memory.
//
// Constants: those of the included files, KCode, VCode (element types), K_SCALING, V_SCALING,
// HEAD_DIM, Q_HEADS, KV_HEADS.
#pragma once

#include "kv_cache/slots.cuh"
#include "linear/epilogue.cuh"
#include "rope/rotation.cuh"

static_assert(OUT_VECTOR == 2 * VECTOR && !GATED);

using Stored = TypeIf<K_SCALING == Scaling::none, Out, uint8_t>;

struct Heads {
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

template <typename Work>
struct Paired : Work {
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

// What a thread can work out before it has its sums.
struct Destination {
  int token;
  Channels channels;
  Rotation rotation;
  CacheSlot slot;

  __device__ static Destination of(const Heads& heads, int token, int output) {
    const Channels channels = Channels::of(output);
    const PendingInteger slot_index = heads.slots.of_token.fetch(token, channels.head >= Q_HEADS);
    const Position position = heads.angles.position_of(token);
    const Rotation rotation =
        heads.angles.at(position, channels.have_partners() ? channels.pair : 0);
    return {token, channels, rotation, heads.slots.locate(slot_index.get())};
  }
};

__device__ void finish_channels(const Problem& problem, const Heads& heads, const Destination& to,
                                const Vector<float, OUT_VECTOR>& sums, float token_factor) {
  const Channels& channels = to.channels;
  const int head = channels.head, matrix = problem.layer.first_matrix();
  const bool is_query = head < Q_HEADS, is_value = head >= Q_HEADS + KV_HEADS;
  Vector<float, VECTOR> halves[2];
#pragma unroll
  for (int v = 0; v < 2; ++v) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const FeatureFactors factors =
          feature_factors(problem, matrix, head * HEAD_DIM + channels.start(v) + i);
      halves[v][i] = finish(sums[v * VECTOR + i], token_factor, factors);
    }
    halves[v] = rounded(halves[v]);
  }
  if (!is_value && channels.have_partners())
    to.rotation.apply(halves[0], halves[1], heads.angles.magnitude);

#pragma unroll
  for (int v = 0; v < 2; ++v) {
    const int channel = channels.start(v);
    if (is_query) {
      store(heads.q.row(to.token, head) + channel, from_floats<Out>(halves[v]));
    } else if (is_value) {
      const auto place = heads.values.head(to.slot, head - Q_HEADS - KV_HEADS);
      write_to_cache<VCode, V_SCALING>(place, channel, halves[v]);
    } else {
      write_to_cache<KCode, K_SCALING>(heads.keys.head(to.slot, head - Q_HEADS), channel,
                                       halves[v]);
    }
  }
}
