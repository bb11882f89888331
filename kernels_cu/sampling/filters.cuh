// Top-k, top-p and min-p, each measured on what the last left unless they are joint.
//
// Constants: those of candidates.cuh.
#pragma once

#include "sampling/candidates.cuh"

struct Filters {
  int64_t top_k;
  float top_p;
  float min_p;
  bool joint;

  __device__ bool has_top_k(int vocabulary) const { return top_k > 0 && top_k < vocabulary; }

  // Returns the nucleus: the mass that the tokens more likely than one that stays must be below.
  template <typename Team>
  __device__ float apply_all_but_top_p(Candidates<Team>& candidates) const {
    float floor = LEAST_VALUE, nucleus = infinity();
    if (has_top_k(candidates.row.size)) floor = candidates.top_k_cut(top_k);
    if (top_p < 1.0f) {
      if (!joint) candidates.raise_floor(floor);
      nucleus = top_p * candidates.mass();
    }
    if (min_p > 0.0f) {
      const float cut = candidates.temperature.value_of(min_p, candidates.top);
      floor = fmaxf(floor, fminf(cut, candidates.top));
    }
    candidates.raise_floor(floor);
    return nucleus;
  }
};

// A field of Params.
struct RowFilters {
  Integers top_k;
  Floats top_p;
  Floats min_p;
  bool joint;

  __device__ Filters operator[](int row) const {
    return {top_k[row], top_p[row], min_p[row], joint};
  }
};
