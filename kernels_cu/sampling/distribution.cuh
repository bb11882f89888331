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

__device__ inline float largest(const LaneValues& values) {
  float top = values[0];
#pragma unroll
  for (int i = 1; i < LANE_TOKENS; ++i) top = fmaxf(top, values[i]);
  return top;
}

struct alignas(8) ChunkSummary {
  float top;   // the largest value
  float mass;  // relative to it
};

// A lane's part of a chunk as it lies in memory, so that several can be on their way at once.
struct LoadedChunk {
  Vector<T, VECTOR> vectors[LANE_TOKENS / VECTOR];

  // Not cleaned: that would cost more than all else that a pass over a row does.
  __device__ LaneValues values() const {
    LaneValues values;
#pragma unroll
    for (int v = 0; v < LANE_TOKENS / VECTOR; ++v) {
      const auto floats = to_floats(vectors[v]);
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) values[v * VECTOR + i] = floats[i];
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

  // `top` is cleaned and possible. Saturation gives NaN a weight of 0, and infinity one of 1.
  __device__ float weight(float x, float top) const {
    return is_linear() ? linear_weight(x, top) : exponential_weight(x, top);
  }

  // This lane's sum of weights, over the values that `counts`.
  template <typename Predicate>
  __device__ float mass(const LaneValues& values, float top, Predicate counts) const {
    const auto sum_of = [&](auto weigh) {
      float sum = 0.0f;
#pragma unroll
      for (int i = 0; i < LANE_TOKENS; ++i) sum = fmaf(weigh(values[i]), counts(values[i]), sum);
      return sum;
    };
    // One branch around the loop, or the cheap case would pay for both.
    if (is_linear()) return sum_of([&](float x) { return linear_weight(x, top); });
    return sum_of([&](float x) { return exponential_weight(x, top); });
  }

  // The value that has this weight.
  __device__ float value_of(float weight, float top) const {
    if (is_linear()) return weight * top;
    return IS_PROBS ? top * exp2f(value * log2f(weight)) : top + value * logf(weight);
  }

 private:
  __device__ bool is_linear() const { return IS_PROBS && value == 1.0f; }

  __device__ float linear_weight(float x, float top) const {
    return __saturatef(x * rcp_approx(top));
  }

  __device__ float exponential_weight(float x, float top) const {
    // Not zero even at an infinite temperature, or an infinite distance would give NaN.
    const float scale = fmaxf((IS_PROBS ? 1.0f : LOG2_E) * rcp_approx(value), SMALLEST_FLOAT);
    const float distance = IS_PROBS ? log2_approx(x) - log2_approx(top) : x - top;
    return __saturatef(exp2_approx(distance * scale));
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
    return {x.row(index), index >= 0 && index < num_rows ? vocabulary : 0};
  }

  __device__ int num_chunks() const { return ceil_div(vocabulary, CHUNK); }
};
