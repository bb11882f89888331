// Copies x to aligned rows, for TMA. If it WIDENS, codes become bfloat16, which holds them exactly
// with their zero points and group scales; a row's scale is kept apart. If it PERMUTES, each run
// gets the order in which recoding.cuh takes the weight's codes. A thread takes a piece.
//
// Constants: those of linear/problem.cuh, WIDENS, PERMUTES, X_ALIGNMENT, Y (the type of the copy).

#include "common/ptx/sync.cuh"
#include "linear/problem.cuh"

constexpr int PIECE = 8, PIECE_BYTES = PIECE * XFormat::BITS / 8;
using Piece = Vector<uint8_t, PIECE_BYTES>;

struct Params {
  Operand<XFormat> x;
  Rows<Y> y;               // [batch, token, column]
  Rows<float> row_scales;  // [batch, token, 1]
  int tokens;
  int depth;
};

template <typename Code>
__device__ void widen(const Params& p, Piece codes, int batch, int token, int k) {
  const float zero = p.x.zero(batch, token, k), scale = p.x.group_scale(batch, token, k);
  Vector<float, PIECE> values = decode<Code>(codes);
#pragma unroll
  for (int i = 0; i < PIECE; ++i) values[i] = (values[i] - zero) * scale;
  store(reinterpret_cast<bfloat16*>(p.y.row(batch, token)) + k, from_floats<bfloat16>(values));
  if (k == 0) store_word(p.row_scales.row(batch, token), p.x.row_scale(batch, token));
}

// Member m of a quad holds columns 4m to 4m + 3 of either half of a run, and word m of the
// weight's.
__device__ inline Piece load_permuted(const uint8_t* row, int k) {
  constexpr int RUN = 32;
  Piece piece;
#pragma unroll
  for (int i = 0; i < PIECE_BYTES; ++i) {
    const int column = k % RUN + i, member = column % 16 / 4, nibble = column / 16 * 4 + column % 4;
    const int source =
        WEIGHT_IS_PREPARED ? 8 * (nibble % 4) + 2 * member + nibble / 4 : 8 * member + nibble;
    piece[i] = load_word<uint8_t>(row + k / RUN * RUN + source);
  }
  return piece;
}

extern "C" __global__ void __launch_bounds__(THREADS) copy_x(const __grid_constant__ Params p) {
  const int64_t element = (int64_t(blockIdx.x) * THREADS + threadIdx.x) * PIECE;
  const int batch = blockIdx.y, token = element / p.depth, k = element % p.depth;
  release_next_kernel();
  wait_for_prior_kernel();
  if (token >= p.tokens) return;

  const int byte = k / PIECE * PIECE_BYTES;
  const auto* row = reinterpret_cast<const uint8_t*>(p.x.values.row(batch, token));
  const Piece piece =
      PERMUTES ? load_permuted(row, k) : load_in_pieces<PIECE_BYTES, X_ALIGNMENT>(row + byte);
  if constexpr (WIDENS) {
    widen<XCode>(p, piece, batch, token, k);
  } else {
    store(reinterpret_cast<uint8_t*>(p.y.row(batch, token)) + byte, piece);
  }
}
