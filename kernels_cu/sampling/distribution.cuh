// A row of logits or probabilities, cut into chunks that one warp reads at a time.
//
// A token's weight is its probability, after temperature, relative to that of a reference value,
// the top. A sum of weights is a mass.
//
// Constants: T (element type), INPUT, VECTOR (elements per load), CHUNK (tokens per chunk).
#pragma once

#include "common/arrays.cuh"
#include "common/ptx/approximate.cuh"
#include "common/vector.cuh"

constexpr bool IS_PROBS = INPUT == Input::probs;
constexpr float LARGEST_FLOAT = 0x1.FFFFFEp127f;
constexpr float SMALLEST_FLOAT = 0x1p-126f;

// Tokens below LEAST_VALUE are impossible. The reciprocal of a probability must not flush to zero.
constexpr float LEAST_VALUE = IS_PROBS ? SMALLEST_FLOAT : -LARGEST_FLOAT;
constexpr float GREATEST_VALUE = IS_PROBS ? 0x1p120f : LARGEST_FLOAT;

__device__ inline float impossible() { return IS_PROBS ? 0.0f : -infinity(); }

// Makes NaN impossible, and infinity finite.
__device__ inline float cleaned(float value) {
  return fminf(fmaxf(value, impossible()), GREATEST_VALUE);
}

constexpr int LANE_TOKENS = CHUNK / WARP_SIZE;
using LaneValues = Vector<float, LANE_TOKENS>;

struct alignas(8) ChunkSummary {
  float top;   // the largest value
  float mass;  // relative to it
};

// A lane's part of a chunk as it lies in memory, so that several can be on their way at once.
struct LoadedChunk {
  Vector<T, VECTOR> vectors[LANE_TOKENS / VECTOR];

  __device__ LaneValues values() const {
    LaneValues values;
#pragma unroll
    for (int v = 0; v < LANE_TOKENS / VECTOR; ++v) {
      const auto floats = to_floats(vectors[v]);
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) values[v * VECTOR + i] = cleaned(floats[i]);
    }
    return values;
  }
};

// Tokens past the end read as impossible.
struct TokenRow {
  const T* data;
  int size;

  // A lane has runs of 16 bytes whatever VECTOR is, so that alignment changes no sum's order.
  static __device__ int token_at(int chunk, int lane_index) {
    constexpr int RUN = 16 / sizeof(T);
    const int run = lane_index / RUN * WARP_SIZE + threadIdx.x % WARP_SIZE;
    return chunk * CHUNK + run * RUN + lane_index % RUN;
  }

  __device__ LoadedChunk load_chunk(int chunk) const {
    LoadedChunk loaded;
#pragma unroll
    for (int v = 0; v < LANE_TOKENS / VECTOR; ++v) {
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) loaded.vectors[v][i] = from_float<T>(impossible());
      const int token = token_at(chunk, v * VECTOR);
      if (token < size) loaded.vectors[v] = load<VECTOR>(data + token);
    }
    return loaded;
  }

  __device__ float operator[](int token) const {
    return token < size ? cleaned(to_float(load<1>(data + token)[0])) : impossible();
  }
};

struct Temperature {
  float value;

  __device__ bool is_greedy() const { return !(value > 0.0f); }

  // The weight of a value that is at most `top`, which is not impossible.
  __device__ float weight(float x, float top) const {
    if (is_linear()) return x * rcp_approx(top);
    const float distance = IS_PROBS ? log2_approx(x * rcp_approx(top)) : x - top;
    return x == top ? 1.0f : exp2_approx(distance * exponent_scale());
  }

  // This lane's sum of weights, over the values from `floor` up.
  __device__ float mass(const LaneValues& values, float top, float floor) const {
    float sum = 0.0f;
    // One branch around the loop, or the cheap case would pay for both.
    if (is_linear()) {
#pragma unroll
      for (int i = 0; i < LANE_TOKENS; ++i) sum += values[i] >= floor ? values[i] : 0.0f;
      return sum * rcp_approx(top);
    }
#pragma unroll
    for (int i = 0; i < LANE_TOKENS; ++i) sum += values[i] >= floor ? weight(values[i], top) : 0.0f;
    return sum;
  }

  // The value that has this weight.
  __device__ float value_of(float weight, float top) const {
    if (is_linear()) return weight * top;
    return IS_PROBS ? top * exp2f(value * log2f(weight)) : top + value * logf(weight);
  }

 private:
  __device__ bool is_linear() const { return IS_PROBS && value == 1.0f; }

  // Neither zero nor infinite, so that no product with it is NaN.
  __device__ float exponent_scale() const {
    return fmaxf((IS_PROBS ? 1.0f : LOG2_E) * rcp_approx(value), SMALLEST_FLOAT);
  }
};

// A field of Params: the row of x, and the temperature, that each result comes from.
struct Distributions {
  Rows<const T> x;
  Integers rows;
  Floats temperature;
  int num_rows;
  int vocabulary;

  // A row index out of range gives an empty row.
  __device__ TokenRow row(int result) const {
    const int64_t index = rows.data ? rows[result] : result;
    if (index < 0 || index >= num_rows) return {nullptr, 0};
    return {x.row(index), vocabulary};
  }

  __device__ int num_chunks() const { return ceil_div(vocabulary, CHUNK); }
};
