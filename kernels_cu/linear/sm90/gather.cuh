// Scattered rows of x, which TMA cannot gather, on their way into a stage.
//
// The helpers' warps take turns with groups of eight rows, and eight lanes copy a row's step. One
// warp alone cannot keep up with the tensor cores.
#pragma once

#include "common/ptx/async_copy.cuh"
#include "linear/sm90/shared.cuh"

class GatheredRows {
  static constexpr int COPY_ROWS = WARP_SIZE / LINE_CHUNKS, TURN_ROWS = 8 * HELPER_WARPS;
  static constexpr int TURNS = ceil_div(TILE_TOKENS, TURN_ROWS);

  uint32_t first_row;
  int turns;  // in which the warp has any of the group's rows; the last one fills up its eight
  uint32_t sources[TURNS][2];

  __device__ uint32_t row(int turn, int half) const {
    return first_row + turn * TURN_ROWS + half * COPY_ROWS;
  }

 public:
  __device__ GatheredRows(const Problem& problem, const Tile& tile, uint32_t helper)
      : first_row(helper / WARP_SIZE * 8 + helper % WARP_SIZE / LINE_CHUNKS),
        turns((tile.group_tokens + TURN_ROWS - 1 - helper / WARP_SIZE * 8) / TURN_ROWS) {
#pragma unroll
    for (int i = 0; i < 2 * TURNS; ++i)
      sources[i / 2][i % 2] = tile.token(problem, row(i / 2, i % 2));
  }

  // Bytes past a row's end become zeros.
  __device__ void copy(Stage& stage, const Problem& problem, int step) const {
    constexpr int ELEMENT_BYTES = sizeof(XFormat::Stored);
    const uint32_t byte = lane_index() % LINE_CHUNKS * CHUNK_BYTES;
    const uint32_t row_bytes = uint32_t(problem.x.values.strides[1]) * ELEMENT_BYTES;
    const int column = step * STEP_DEPTH + byte / ELEMENT_BYTES;
    const auto* x = reinterpret_cast<const uint8_t*>(problem.x.values.data + column);
    uint8_t* const halves[] = {stage.x.data + stage.x.swizzled(row(0, 0), byte),
                               stage.x.data + stage.x.swizzled(row(0, 1), byte)};
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      if (turn >= turns) break;
#pragma unroll
      for (int i = 0; i < 2 * STEP_LINES; ++i) {
        const int half = i / STEP_LINES, line = i % STEP_LINES;
        cp_async(halves[half] + (line * TILE_TOKENS + turn * TURN_ROWS) * LINE_BYTES,
                 x + uint64_t(sources[turn][half]) * row_bytes + line * LINE_BYTES,
                 column + line * LINE_DEPTH < problem.depth);
      }
    }
  }

  // The rows' scales at `k`, which differs between the eight lanes of a row.
  __device__ void copy_scales(GroupWords& words, const Problem& problem, int k) const {
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      if (turn >= turns) break;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        cp_async<4>(words.rows + row(turn, half),
                    problem.x.scale_address(0, sources[turn][half], k));
      }
    }
  }
};
