// Rope inside attention, for keys that are stored unrotated. Queries turn once, in shared memory,
// and keys turn in registers each time that they are read.
//
// Angles count in 2^-32 turns, so that whole turns come off as the product with a position wraps.
//
// Constants: HAS_ROPE, ROPE_INTERLEAVED (a pair is channels 2i and 2i + 1, not i and i + PAIRS).
#pragma once

#include "attention/problem.cuh"
#include "attention/tiles.cuh"

// Pairs fill whole fragments, so each half of a head has a half of a tile's columns.
constexpr int PAIRS = ceil_div(HEAD_DIM / 2, FRAGMENT) * FRAGMENT;
constexpr int HEAD_PARTS = HAS_ROPE && !ROPE_INTERLEAVED ? 2 : 1;

// A rotation can take an element past float16's range, so rotated ones are halved.
constexpr float ROTATED_SCALE = sizeof(Cached) == 1 || is_same<T, float16> ? 0.5f : 1.0f;

struct Rotation {
  static constexpr double RADIANS_PER_UNIT = 6.283185307179586 / 4294967296.0;

  uint32_t steps[HAS_ROPE ? PAIRS : 1];  // each pair's angle per position

  // By the whole block, which must synchronise before it turns anything.
  __device__ void read(const Frequency* inv_freq) {
    for (int pair = threadIdx.x; pair < PAIRS; pair += THREADS) {
      const Frequency radians = pair < HEAD_DIM / 2 ? load<1>(inv_freq + pair)[0] : 0;
      steps[pair] = int64_t(rint(radians * (1 / RADIANS_PER_UNIT)));
    }
  }

  __device__ void turn(float& a, float& b, int pair, int position) const {
    const float angle = int32_t(steps[pair] * uint32_t(position)) * float(RADIANS_PER_UNIT);
    const float cos = cos_approx(angle) * ROTATED_SCALE, sin = sin_approx(angle) * ROTATED_SCALE;
    const float turned_a = fmaf(a, cos, -b * sin);
    b = fmaf(b, cos, a * sin);
    a = turned_a;
  }

  // By the whole block.
  template <typename Tile, typename Position>
  __device__ void turn_queries(Tile& queries, int num_rows, Position position_of_row) const {
    for (int i = threadIdx.x; i < num_rows * PAIRS; i += THREADS) {
      const int row = i / PAIRS, pair = i % PAIRS;
      T& first = *queries.at(row, query_column(ROPE_INTERLEAVED ? 2 * pair : pair));
      T& second = *queries.at(row, query_column(ROPE_INTERLEAVED ? 2 * pair + 1 : pair + PAIRS));
      float a = to_float(first), b = to_float(second);
      turn(a, b, pair, position_of_row(row));
      first = from_float<T>(a);
      second = from_float<T>(b);
    }
  }

  // Where two fragments start that hold only whole pairs between them. `index` < PAIRS / 16.
  __device__ static int fragment_column(int index, int which) {
    return ROPE_INTERLEAVED ? (2 * index + which) * FRAGMENT : index * FRAGMENT + which * PAIRS;
  }

  // Those two fragments of 16 keys, as `read_fragment` gives them. Of each of its two keys, a
  // thread has four channels in either fragment.
  template <typename Key>
  __device__ void turn_keys(Fragment (&fragments)[2], int index, int first_key) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int key = first_key + threadIdx.x % WARP_SIZE / 4 + 8 * row;
      float values[8];
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const float2 both = unpack_pair<Key>(fragments[word / 2][word % 2 * 2 + row]);
        values[rank(word, 0)] = both.x;
        values[rank(word, 1)] = both.y;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int first = ROPE_INTERLEAVED ? 2 * i : i, second = first + (ROPE_INTERLEAVED ? 1 : 4);
        const int channel = fragment_column(index, first / 4) + own_channel(first % 4);
        turn(values[first], values[second], ROPE_INTERLEAVED ? channel / 2 : channel, key);
      }
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        fragments[word / 2][word % 2 * 2 + row] =
            pack_pair<Key>(values[rank(word, 0)], values[rank(word, 1)]);
      }
    }
  }

  // The place, in the order of their channels, of half of one of a thread's four words of a key.
  __device__ static int rank(int word, int half) {
    return sizeof(Cached) == 1 ? word / 2 * 4 + 2 * half + word % 2 : 2 * word + half;
  }

  // The thread's i-th channel of a fragment.
  __device__ static int own_channel(int i) {
    const int lane = threadIdx.x % 4;
    return sizeof(Cached) == 1 ? 4 * lane + i : i / 2 * 8 + 2 * lane + i % 2;
  }

  __device__ static int query_column(int channel) {
    return sizeof(Cached) == 1 ? widened_column(channel) : channel;
  }
};
