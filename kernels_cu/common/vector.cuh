// N adjacent elements, moved with the widest loads and stores and converted in pairs.
#pragma once

#include "common/ptx/convert.cuh"
#include "common/ptx/memory.cuh"

// clang-format off
template <int BYTES> struct WidestWord { using Type = uint4; };
template <> struct WidestWord<8> { using Type = uint2; };
template <> struct WidestWord<4> { using Type = uint32_t; };
template <> struct WidestWord<2> { using Type = uint16_t; };
template <> struct WidestWord<1> { using Type = uint8_t; };
// clang-format on

// N is a power of two. In memory a vector must be aligned to its size, or to 16 bytes if larger.
template <typename Element, int N>
union Vector {
  using Word = typename WidestWord<sizeof(Element) * N>::Type;
  static constexpr int WORDS = sizeof(Element) * N / sizeof(Word);
  static constexpr bool HOLDS_PAIRS = sizeof(Element) == 2 && N >= 2;

  Word words[WORDS];  // first, so that `= {}` clears it all
  Element elements[N];
  uint32_t pairs[ceil_div(N * sizeof(Element), 4)];

  __device__ Element& operator[](int i) { return elements[i]; }
  __device__ const Element& operator[](int i) const { return elements[i]; }
};

template <int N, typename Element>
__device__ Vector<Element, N> load(const Element* address) {
  using Word = typename Vector<Element, N>::Word;
  Vector<Element, N> vector;
#pragma unroll
  for (int i = 0; i < vector.WORDS; ++i) {
    vector.words[i] = load_word<Word>(reinterpret_cast<const Word*>(address) + i);
  }
  return vector;
}

template <typename Element, int N>
__device__ void store(Element* address, const Vector<Element, N>& vector) {
  using Word = typename Vector<Element, N>::Word;
#pragma unroll
  for (int i = 0; i < vector.WORDS; ++i) {
    store_word(reinterpret_cast<Word*>(address) + i, vector.words[i]);
  }
}

// These two are for an address that is aligned only to PIECE elements. They leave out the pieces
// from `count` elements on, which load as zeros.
template <int N, int PIECE, typename Element>
__device__ Vector<Element, N> load_in_pieces(const Element* address, int count = N) {
  constexpr int SIZE = PIECE < N ? PIECE : N;
  Vector<Element, N> vector;
#pragma unroll
  for (int i = 0; i < N; i += SIZE) {
    const auto piece = i < count ? load<SIZE>(address + i) : Vector<Element, SIZE>{};
#pragma unroll
    for (int j = 0; j < SIZE; ++j) vector[i + j] = piece[j];
  }
  return vector;
}

template <int PIECE, typename Element, int N>
__device__ void store_in_pieces(Element* address, const Vector<Element, N>& vector, int count = N) {
  constexpr int SIZE = PIECE < N ? PIECE : N;
#pragma unroll
  for (int i = 0; i < N; i += SIZE) {
    Vector<Element, SIZE> piece;
#pragma unroll
    for (int j = 0; j < SIZE; ++j) piece[j] = vector[i + j];
    if (i < count) store(address + i, piece);
  }
}

template <typename Element, int N>
__device__ Vector<float, N> to_floats(const Vector<Element, N>& vector) {
  Vector<float, N> floats;
  if constexpr (Vector<Element, N>::HOLDS_PAIRS) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const float2 pair = unpack_pair<Element>(vector.pairs[i]);
      floats[2 * i] = pair.x;
      floats[2 * i + 1] = pair.y;
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) floats[i] = to_float(vector[i]);
  }
  return floats;
}

// Rounds to nearest, ties to even.
template <typename Element, int N>
__device__ Vector<Element, N> from_floats(const Vector<float, N>& floats) {
  Vector<Element, N> vector;
  if constexpr (Vector<Element, N>::HOLDS_PAIRS) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      vector.pairs[i] = pack_pair<Element>(floats[2 * i], floats[2 * i + 1]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) vector[i] = from_float<Element>(floats[i]);
  }
  return vector;
}
