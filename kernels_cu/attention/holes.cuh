// Keys whose page number lies outside the cache. They are copied as zeros, and no query sees them.
#pragma once

#include "attention/scores.cuh"

// A bit for each of a tile's keys, from those who copy it to those who score it. Only the lowest
// WORD_KEYS bits of a word count.
template <int KEYS, int WORD_KEYS>
struct Holes {
  static constexpr uint32_t WORDS = KEYS / WORD_KEYS;

  uint32_t words[WORDS];

  // By a whole warp.
  __device__ bool any() const {
    return IS_PAGED && __any_sync(FULL_WARP, words[lane_index() % WORDS] != 0);
  }

  __device__ void hide(Accumulator<KEYS>& scores) const {
#pragma unroll
    for (int i = 0; i < scores.ENTRIES; ++i) {
      const uint32_t key = scores.column(i);
      if (words[key / WORD_KEYS] >> key % WORD_KEYS & 1) scores[i] = -infinity();
    }
  }
};
