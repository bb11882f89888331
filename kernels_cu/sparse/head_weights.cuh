// What each head's product counts for in a key's score.
//
// Constants: Weight (element type), HAS_WEIGHTS (or else each is 1).
#pragma once

#include "attention/problem.cuh"

// It takes in the scale of a quantized query, which is positive and so passes through relu.
// `token` counts all requests' tokens.
__device__ inline float head_weight(const Problem& p, const Rows<const Weight>& weights, int token,
                                    int head) {
  const float weight = HAS_WEIGHTS ? to_float(load<1>(weights.row(token, head))[0]) : 1.0f;
  if (sizeof(Query) > 1) return weight;
  return weight * load_word<float>(p.q_scales.row(token, token, head));  // one of the strides is 0
}
