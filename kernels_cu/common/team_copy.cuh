// A copy by some of a block's threads.
#pragma once

#include "common/vector.cuh"

// One of `threads` threads that work together.
struct Team {
  int thread;
  int threads;
};

// `count` and both addresses are multiples of N elements. Each thread has DEPTH loads under way.
template <int N, int DEPTH = 4, typename Element>
__device__ void copy_elements(Element* to, const Element* from, int count, Team team) {
  const int stride = team.threads * N;
  for (int first = team.thread * N; first < count; first += DEPTH * stride) {
    Vector<Element, N> vectors[DEPTH];
#pragma unroll
    for (int v = 0; v < DEPTH; ++v) {
      if (first + v * stride < count) vectors[v] = load<N>(from + first + v * stride);
    }
#pragma unroll
    for (int v = 0; v < DEPTH; ++v) {
      if (first + v * stride < count) store(to + first + v * stride, vectors[v]);
    }
  }
}

template <int N, typename Element>
__device__ void clear_elements(Element* to, int count, Team team) {
  for (int i = team.thread * N; i < count; i += team.threads * N) {
    store(to + i, Vector<Element, N>{});
  }
}
