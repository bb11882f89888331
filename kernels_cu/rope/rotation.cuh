// Rotary position embedding: pair i of a head, (a, b), becomes (a cos - b sin, b cos + a sin) at
// the angle position * frequency[i]. The pair is channels i and i + ROTARY_DIM / 2, or 2i and
// 2i + 1 if INTERLEAVED. A thread turns VECTOR adjacent pairs, which it holds as two vectors.
//
// A token has a position on each of AXES axes (time, height, width). Axis a takes SECTION_a of the
// pairs, and the first takes the rest: one run after another, or in turns if INTERLEAVED_SECTIONS.
//
// Constants: those above, SECTION_1, SECTION_2, SECTION_3, Angle (element type of the table or
// frequencies), HAS_TABLE, HAS_TABLE_OFFSETS.
#pragma once

#include "common/arrays.cuh"
#include "common/ptx/approximate.cuh"
#include "common/vector.cuh"

constexpr int PAIRS = ROTARY_DIM / 2;
constexpr int SECOND_VECTOR = INTERLEAVED ? VECTOR : PAIRS;  // channels after a thread's first

__device__ inline int first_channel_of(int pair) { return INTERLEAVED ? 2 * pair : pair; }

// The first channel of either of the two vectors from a pair on. Past ROTARY_DIM they are
// neighbours.
__device__ inline int vector_start(int pair, int which, bool rotates) {
  return rotates ? first_channel_of(pair) + which * SECOND_VECTOR : 2 * pair + which * VECTOR;
}

__device__ inline int axis_of(int pair) {
  if (INTERLEAVED_SECTIONS) {
    const int axis = pair % AXES;
    return pair / AXES < (axis == 1 ? SECTION_1 : axis == 2 ? SECTION_2 : SECTION_3) ? axis : 0;
  }
  constexpr int START_3 = PAIRS - SECTION_3, START_2 = START_3 - SECTION_2;
  return (pair >= START_2 - SECTION_1) + (pair >= START_2) + (pair >= START_3);
}

struct Position {
  int64_t on_axis[AXES];

  __device__ int64_t of_pair(int pair) const {
    int64_t position = on_axis[0];
#pragma unroll
    for (int axis = 1; axis < AXES; ++axis) {
      if (axis_of(pair) == axis) position = on_axis[axis];
    }
    return position;
  }
};

struct Rotation {
  Vector<float, VECTOR> cos, sin;

  __device__ void apply(Vector<float, VECTOR>& first, Vector<float, VECTOR>& second,
                        float magnitude) const {
    const auto channel = [&](int i) -> float& {
      return i < VECTOR ? first[i] : second[i - VECTOR];
    };
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      float& a = channel(INTERLEAVED ? 2 * i : i);
      float& b = channel(INTERLEAVED ? 2 * i + 1 : i + VECTOR);
      const float cosine = cos[i] * magnitude, sine = sin[i] * magnitude;
      const float turned_a = fmaf(a, cosine, -b * sine);
      b = fmaf(b, cosine, a * sine);
      a = turned_a;
    }
  }
};

// A position outside the table turns nothing.
template <typename Element>
__device__ Rotation look_up(const Rows<const Element>& table, int64_t rows, Position position,
                            int pair) {
  constexpr int RUN = AXES == 1 ? VECTOR : 1;  // pairs that are sure to share a position
  Rotation rotation;
#pragma unroll
  for (int start = 0; start < VECTOR; start += RUN) {
    const int64_t row = position.of_pair(pair + start);
    Vector<float, RUN> ones;
#pragma unroll
    for (int i = 0; i < RUN; ++i) ones[i] = 1.0f;
    Vector<Element, RUN> cos = from_floats<Element>(ones), sin = {};
    if (row >= 0 && row < rows) {
      cos = load<RUN>(table.row(row) + pair + start);
      sin = load<RUN>(table.row(row) + pair + start + PAIRS);
    }
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      rotation.cos[start + i] = to_float(cos[i]);
      rotation.sin[start + i] = to_float(sin[i]);
    }
  }
  return rotation;
}

// Whole turns come off in double: in float, an angle at position 131,071 is off by up to 0.004.
template <typename Element>
__device__ Rotation compute(const Element* frequencies, Position position, int pair) {
  constexpr double TURN = 6.283185307179586;
  const auto frequency = load<VECTOR>(frequencies + pair);
  Rotation rotation;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    const double turns = position.of_pair(pair + i) * (1.0 / TURN) * frequency[i];
    const float angle = float(turns - rint(turns)) * float(TURN);
    rotation.cos[i] = cos_approx(angle);
    rotation.sin[i] = sin_approx(angle);
  }
  return rotation;
}

template <typename Element>
struct Angles {
  Rows<const Element> source;  // [table_rows, cosines then sines] if HAS_TABLE, else frequencies
  Integers positions[4];
  Integers table_offsets;
  int64_t table_rows;
  float magnitude;

  // Call it after other loads have started: it waits for its own.
  __device__ Position position_of(int64_t token) const {
    PendingInteger entries[AXES];
#pragma unroll
    for (int axis = 1; axis < AXES; ++axis) entries[axis] = positions[axis].fetch(token);
    const uint64_t offset = HAS_TABLE_OFFSETS ? table_offsets[token] : 0;
    Position position = {int64_t(positions[0][token] + offset)};
#pragma unroll
    for (int axis = 1; axis < AXES; ++axis) position.on_axis[axis] = entries[axis].get() + offset;
    return position;
  }

  // Without the magnitude, so that it need not wait for the table.
  __device__ Rotation at(Position position, int pair) const {
    if constexpr (HAS_TABLE) {
      return look_up(source, table_rows, position, pair);
    } else {
      return compute(source.data, position, pair);
    }
  }
};
