// Counter-based random numbers: Philox 4x32 with 10 rounds (Salmon et al., SC 2011).
#pragma once

#include "common/arrays.cuh"

// Each op has its own, so two ops may be given the same seed and offset.
enum class RandomStream : uint32_t { sample, verify };

__device__ inline uint4 philox(uint4 counter, uint2 key) {
  constexpr uint64_t MULTIPLIER_0 = 0xD2511F53, MULTIPLIER_1 = 0xCD9E8D57;
  constexpr uint32_t KEY_STEP_0 = 0x9E3779B9, KEY_STEP_1 = 0xBB67AE85;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = MULTIPLIER_0 * counter.x, second = MULTIPLIER_1 * counter.z;
    counter = {uint32_t(second >> 32) ^ counter.y ^ key.x, uint32_t(second),
               uint32_t(first >> 32) ^ counter.w ^ key.y, uint32_t(first)};
    key = {key.x + KEY_STEP_0, key.y + KEY_STEP_1};
  }
  return counter;
}

// One row's random numbers in one call. Equal indices give equal numbers.
struct Random {
  static constexpr int INDEX_BITS = 28;

  uint64_t seed;
  uint64_t offset;
  uint32_t row;
  RandomStream stream;

  // Strictly between 0 and 1, in steps of 2^-32 near 0.
  __device__ float uniform(uint32_t index) const {
    const uint32_t position = uint32_t(stream) << INDEX_BITS | index % (1u << INDEX_BITS);
    const uint4 bits = philox({uint32_t(offset), uint32_t(offset >> 32), row, position},
                              {uint32_t(seed), uint32_t(seed >> 32)});
    return fminf((float(bits.x) + 0.5f) * 0x1p-32f, 1.0f - 0x1p-24f);
  }

  // Exponentially distributed, with mean 1. Never 0 or infinite.
  __device__ float exponential(uint32_t index) const { return -log1pf(-uniform(index)); }
};

// A field of Params.
struct Seeds {
  Integers seed;
  Integers offset;
  bool is_per_row;  // if so, a row's numbers do not depend on where in the batch it stands

  __device__ Random for_row(uint32_t row, RandomStream stream) const {
    return {uint64_t(seed[row]), uint64_t(offset[row]), is_per_row ? 0 : row, stream};
  }
};
