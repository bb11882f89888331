// RUN adjacent values of a row, which one thread takes at a time.
#pragma once

#include "common/vector.cuh"

constexpr int RUN = 8;

struct Run {
  int first;  // the index of values[0]
  Vector<float, RUN> values;
};

// Loads PIECE elements at a time. NaN, and a piece that starts at or past `size`, read as -inf.
template <int PIECE, typename Element>
__device__ Run load_run(const Element* row, int first, int size) {
  Vector<Element, PIECE> pieces[RUN / PIECE];
#pragma unroll
  for (int p = 0; p < RUN / PIECE; ++p) {
#pragma unroll
    for (int i = 0; i < PIECE; ++i) pieces[p][i] = from_float<Element>(-infinity());
    if (first + p * PIECE < size) pieces[p] = load<PIECE>(row + first + p * PIECE);
  }
  Run run = {first};
#pragma unroll
  for (int p = 0; p < RUN / PIECE; ++p) {
    const auto floats = to_floats(pieces[p]);
#pragma unroll
    for (int i = 0; i < PIECE; ++i) run.values[p * PIECE + i] = fmaxf(floats[i], -infinity());
  }
  return run;
}
