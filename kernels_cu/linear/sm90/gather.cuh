// Scattered rows of x, which TMA cannot gather, on their way into a stage.
//
// The helpers' warps take turns with groups of eight rows, and eight lanes copy a row's step. One
// warp alone cannot keep up with the tensor cores.
#pragma once

#include "common/ptx/async_copy.cuh"
#include "linear/sm90/shared.cuh"

class GatheredRows {
  static constexpr int COPY_ROWS = WARP_SIZE / LINE_CHUNKS, TURN_ROWS = 8 * HELPER_WARPS;
  static constexpr int COPIES = 2 * ceil_div(TILE_TOKENS, TURN_ROWS);

  uint32_t first_row;
  uint32_t sources[COPIES];

  __device__ uint32_t row_in_turn(int copy) const { return first_row + copy % 2 * COPY_ROWS; }
  __device__ uint32_t row(int copy) const { return row_in_turn(copy) + copy / 2 * TURN_ROWS; }

 public:
  __device__ GatheredRows(const Problem& problem, const Tile& tile, uint32_t helper)
      : first_row(helper / WARP_SIZE * 8 + lane_index() / LINE_CHUNKS) {
#pragma unroll
    for (int i = 0; i < COPIES; ++i) sources[i] = tile.token(problem, row(i));
  }

  // Rows past the group's end are left as they are. Bytes past a row's end become zeros.
  __device__ void copy(Stage& stage, const Problem& problem, const Tile& tile, int step) const {
    constexpr int ELEMENT_BYTES = sizeof(XFormat::Stored);
    const uint32_t byte = lane_index() % LINE_CHUNKS * CHUNK_BYTES;
    const uint32_t row_bytes = problem.x.values.strides[1] * ELEMENT_BYTES;
    const int column = step * STEP_DEPTH + byte / ELEMENT_BYTES;
    const auto* x = reinterpret_cast<const uint8_t*>(problem.x.values.data + column);
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      if (row(i) >= tile.group_tokens) continue;
      uint8_t* turn = stage.x.data + i / 2 * TURN_ROWS * X_STEP_BYTES;
      cp_async(turn + stage.x.swizzled(row_in_turn(i), byte), x + uint64_t(sources[i]) * row_bytes,
               column < problem.depth);
    }
  }
};
