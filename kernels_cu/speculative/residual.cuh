// The weights that a request's final token is drawn with: the target's probabilities where its walk
// stopped, less the draft's if one was rejected there. Without those, a rejected token had all.
//
// With RACES, the caller gives exponential noise, and the token with the best score wins instead.
//
// Constants: RACES, and those of sampling/distribution.cuh.
#pragma once

#include "sampling/distribution.cuh"
#include "speculative/stop.cuh"

// A token keeps this much of its probability, so that if rounding leaves nothing else, the draw
// follows the target.
constexpr float TRACE = 0x1p-32f;

// Tokens of which nothing is `left` race behind all others, by their `whole` probability.
__device__ inline float score(float left, float whole, float noise) {
  return left > 0.0f ? left / noise : whole > 0.0f ? -noise / whole : -infinity();
}

struct Residual {
  TokenRow target;
  TokenRow draft;  // may be empty
  const float* exponentials;
  const int32_t* rejected;
  int num_rejected;

  // This lane's weights, or with RACES its scores.
  __device__ LaneValues operator[](int chunk) const {
    const LaneValues targets = target.load_chunk(chunk).values();
    const LaneValues noise = RACES ? noise_of(chunk) : LaneValues{};
    LaneValues values = left_of(targets, chunk);
#pragma unroll
    for (int i = 0; i < LANE_TOKENS; ++i) {
      const float whole = cleaned(targets[i]);
      values[i] = RACES ? score(values[i], whole, noise[i]) : fmaxf(values[i], whole * TRACE);
    }
    return values;
  }

  // May be negative.
  __device__ LaneValues left_of(const LaneValues& targets, int chunk) const {
    LaneValues weights = draft.load_chunk(chunk).values();
#pragma unroll
    for (int i = 0; i < LANE_TOKENS; ++i) weights[i] = cleaned(targets[i]) - cleaned(weights[i]);
    for (int r = 0; r < num_rejected; ++r) {
      const int token = load_word<int32_t>(rejected + r);
      if (token / CHUNK != chunk) continue;
#pragma unroll
      for (int i = 0; i < LANE_TOKENS; ++i) {
        if (TokenRow::token_at(chunk, i) == token) weights[i] = 0.0f;
      }
    }
    return weights;
  }

  __device__ LaneValues noise_of(int chunk) const {
    LaneValues noise;
#pragma unroll
    for (int first = 0; first < LANE_TOKENS; first += VECTOR) {
      const int token = TokenRow::token_at(chunk, first);
      Vector<float, VECTOR> loaded = {};
      if (token < target.size) loaded = load<VECTOR>(exponentials + token);
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) noise[first + i] = fmaxf(loaded[i], SMALLEST_FLOAT);
    }
    return noise;
  }
};

// A field of Params.
struct Residuals {
  Rows<const T> target;  // [batch, rows, vocabulary]
  Rows<const T> draft;
  Rows<const float> exponentials;
  Rows<const int32_t> stops;
  int vocabulary;

  __device__ Residual operator[](int request) const {
    const Stop stop = load_word<Stop>(stops.row(request));
    const bool subtracts_draft = draft && stop.num_rejected > 0;
    const TokenRow target_row = {target.row(request, stop.row), vocabulary};
    const TokenRow draft_row = {draft.row(request, stop.row), subtracts_draft ? vocabulary : 0};
    const float* noise = exponentials.row(request, stop.row);
    return {target_row, draft_row, noise, stops.row(request) + STOP_WORDS, stop.num_rejected};
  }

  __device__ int num_chunks() const { return ceil_div(vocabulary, CHUNK); }
};
