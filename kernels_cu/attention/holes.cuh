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

  // A bit for each of the thread's scores in a row. Unrolled, it would make the callers spill.
  __device__ uint32_t of_thread() const {
    uint32_t bits = 0;
#pragma unroll 1
    for (uint32_t entry = 0; entry < Accumulator<KEYS>::ENTRIES; entry += 4) {
      const uint32_t key = Accumulator<KEYS>::column(entry);
      bits |= (words[key / WORD_KEYS] >> key % WORD_KEYS & 3) << entry / 2;
    }
    return bits;
  }
};
