// The weights that a request's final token is drawn with: the target's probabilities where its walk
// stopped, less the draft's if one was rejected there. Without those, a rejected token had all.
//
// Constants: those of sampling/distribution.cuh.
#pragma once

#include "sampling/distribution.cuh"
#include "speculative/stop.cuh"

// A token keeps this much of its probability, so that if rounding leaves nothing else, the draw
// follows the target.
constexpr float TRACE = 0x1p-32f;

struct Residual {
  TokenRow target;
  TokenRow draft;  // may be empty
  const int32_t* rejected;
  int num_rejected;

  __device__ LaneValues weights(int chunk) const {
    const LaneValues targets = target.load_chunk(chunk).values();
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
#pragma unroll
    for (int i = 0; i < LANE_TOKENS; ++i) {
      weights[i] = fmaxf(weights[i], cleaned(targets[i]) * TRACE);
    }
    return weights;
  }
};

// A field of Params.
struct Residuals {
  Rows<const T> target;  // [batch, rows, vocabulary]
  Rows<const T> draft;
  Rows<const int32_t> stops;
  int vocabulary;

  __device__ Residual operator[](int request) const {
    const Stop stop = load_word<Stop>(stops.row(request));
    const bool subtracts_draft = draft && stop.num_rejected > 0;
    const TokenRow target_row = {target.row(request, stop.row), vocabulary};
    const TokenRow draft_row = {draft.row(request, stop.row), subtracts_draft ? vocabulary : 0};
    return {target_row, draft_row, stops.row(request) + STOP_WORDS, stop.num_rejected};
  }

  __device__ int num_chunks() const { return ceil_div(vocabulary, CHUNK); }
};
