// Encodes floats, and decodes words in every way that common/codes.cuh offers. Constants: Code.

// clang-format off
#include "switches"
#include "common/codes.cuh"
// clang-format on

constexpr int WORD_CODES = 32 / CODE_BITS<Code>;

struct Params {
  const float* floats;  // [words, WORD_CODES], like each plane of `decoded`
  const uint8_t* words;
  uint8_t* encoded;
  float* decoded;  // [6, words, WORD_CODES]
};

template <typename T>
__device__ void decode_to(float* adjacent, float* apart, uint32_t word) {
#pragma unroll
  for (int i = 0; i < WORD_CODES / 2; ++i) {
    store_word(adjacent + 2 * i, unpack_pair<T>(decode_pair<T, Code>(word, i)));
    const float2 pair = unpack_pair<T>(decode_apart<T, Code>(word, i));
    store_word(apart + i, pair.x);
    store_word(apart + i + WORD_CODES / 2, pair.y);
  }
}

extern "C" __global__ void convert_codes(const __grid_constant__ Params p) {
  const int index = blockIdx.x * THREADS + threadIdx.x, plane = gridDim.x * THREADS * WORD_CODES;
  store(p.encoded + 4 * index, encode<Code>(load<WORD_CODES>(p.floats + index * WORD_CODES)));
  const auto packed = load<4>(p.words + 4 * index);
  float* decoded = p.decoded + index * WORD_CODES;
  store(decoded, decode<Code>(packed));
  decode_to<float16>(decoded + plane, decoded + 2 * plane, packed.words[0]);
  decode_to<bfloat16>(decoded + 3 * plane, decoded + 4 * plane, packed.words[0]);
  for (int i = 0; i < WORD_CODES / 2; ++i) {
    const uint32_t pair = widen_pair<bfloat16, Code>(packed.words[0], i);
    store_word(decoded + 5 * plane + 2 * i, unpack_pair<bfloat16>(pair));
  }
}
