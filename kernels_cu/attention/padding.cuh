// What a call writes besides its requests' rows: zeros and a log-sum-exp of -inf for the tokens
// that no request has, and the scale of a quantized result.
#pragma once

#include "attention/problem.cuh"

constexpr uint32_t MAX_PADDING_BLOCKS = 128;  // enough to fill memory's bandwidth

__device__ inline void clear_token(const Problem& p, int token) {
  constexpr int ROW_VECTORS = VALUE_DIM / OUT_VECTOR;
  const Output& output = p.output;
  const int heads = p.num_kv_heads * output.group.value;
#pragma unroll 1
  for (int i = lane_index(); i < heads * ROW_VECTORS; i += WARP_SIZE) {
    const RowPlace row = {0, token, i / ROW_VECTORS};
    const int column = i % ROW_VECTORS * OUT_VECTOR;
    if (!p.keeps_padding) store(row.in(output.out) + column, Vector<Out, OUT_VECTOR>{});
    if (column == 0) output.write_mass(row, {});
  }
}

// By WARPS whole warps of every block, each with its number among them.
template <int WARPS>
__device__ void write_padding(const Problem& p, uint32_t warp) {
  const uint32_t block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  if (QUANTIZES && block == 0 && warp == 0) store_word(p.output.scale, p.output.step());
  if (!p.writes_padding || block >= MAX_PADDING_BLOCKS) return;
  const uint32_t blocks = min(gridDim.x * gridDim.y * gridDim.z, MAX_PADDING_BLOCKS);
  p.tokens.for_each_gap([&](Span gap) {
#pragma unroll 1
    for (int token = gap.begin + warp * blocks + block; token < gap.end; token += WARPS * blocks) {
      clear_token(p, token);
    }
  });
}
