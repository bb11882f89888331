// The rows, weights and experts of each token's choices, as `moe_combine` takes them. A thread
// takes a token.

#include "tensors.cuh"

struct Params {
  const Ints<> places;  // `[tokens, choices]`: rows, or with a `capacity` rows within a slab
  const Ints<> ids;
  const Reals<> given_weights;
  Ints<> rows;
  Ints<> experts;
  Reals<> weights;
  int capacity;
  bool are_weights_by_row;
  bool renormalize;
  float scale;
};

extern "C" __global__ void weigh_choices(const __grid_constant__ Params p) {
  const int64_t choices = p.weights.all.columns;
  for (int64_t token : in_grid(p.weights.all.rows)) {
    float sum = 0;
    for (int64_t j = 0; p.renormalize && j < choices; ++j) sum += p.given_weights(token, j);
    for (int64_t j = 0; j < choices; ++j) {
      const int64_t place = p.places(token, j), expert = place < 0 ? -1 : int64_t(p.ids(token, j));
      const float weight =
          p.are_weights_by_row ? p.given_weights[place] : p.given_weights(token, j);
      p.rows(token, j) = place < 0 ? -1 : expert * p.capacity + place;
      p.experts(token, j) = expert;
      p.weights(token, j) = weight / (p.renormalize ? sum : 1) * p.scale;
    }
  }
}
