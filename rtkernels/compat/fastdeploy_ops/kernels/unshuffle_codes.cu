// Plain signed codes, `[experts * features, columns]` in bytes, from a layout that is shuffled for
// tensor cores. A thread makes a byte. It runs once for a weight.
//
// Every such layout cuts the matrix into tiles, and within a tile permutes the bits of a code's
// index.

#include "tensors.cuh"

struct Params {
  const Ints<> stored;  // `[experts, words]`
  Ints<> codes;
  int64_t feature_bits;  // where the bits of a feature in its tile go, a hex digit each
  int64_t column_bits;   // likewise
  int tile_features;
  int tile_columns;
  int feature_step;  // tiles from one to the next along the features
  int column_step;
  int features;
  int code_bits;
  bool is_offset;   // by half the range
  int result_bits;  // the codes' own, or 8 for a byte each
};

__device__ int64_t spread(int64_t index, int64_t places) {
  int64_t result = 0;
  for (; index > 0; index >>= 1, places >>= 4) result |= (index & 1) << (places & 15);
  return result;
}

__device__ int code_at(const Params& p, int64_t expert, int64_t feature, int64_t column) {
  const int64_t tile =
      feature / p.tile_features * p.feature_step + column / p.tile_columns * p.column_step;
  const int64_t index = tile * p.tile_features * p.tile_columns +
                        spread(feature % p.tile_features, p.feature_bits) +
                        spread(column % p.tile_columns, p.column_bits);
  const int64_t bit = index * p.code_bits;
  const int word_bits = 8 * p.stored.all.width, range = 1 << p.code_bits;
  const int code = p.stored(expert, bit / word_bits) >> bit % word_bits & (range - 1);
  return (p.is_offset ? code : code ^ range / 2) - range / 2;
}

extern "C" __global__ void unshuffle_codes(const __grid_constant__ Params p) {
  const int64_t width = p.codes.all.columns;
  const int per_byte = 8 / p.result_bits;
  for (int64_t index : in_grid(p.codes.all.rows * width)) {
    const int64_t row = index / width, byte = index % width;
    int bits = 0;
    for (int i = 0; i < per_byte; ++i) {
      const int code = code_at(p, row / p.features, row % p.features, byte * per_byte + i);
      bits |= (code & ((1 << p.result_bits) - 1)) << i * p.result_bits;
    }
    p.codes(row, byte) = bits;
  }
}
