// How a consumer warp of the Hopper kernel writes its 16 rows of a piece.
#pragma once

#include "attention/hopper_layout.cuh"
#include "attention/softmax.cuh"

// One of a thread's two rows. The sums stay as they are: if they were scaled in place, the compiler
// would move them between registers at every step.
template <int BLOCKS>
struct ResultRow {
  const float (&sums)[BLOCKS][4];
  int i;
  float factor;
  float lse;

  __device__ float2 pair(int block) const {
    return {sums[block][2 * i] * factor, sums[block][2 * i + 1] * factor};
  }

  __device__ void write_part(const Splits& splits, uint32_t slot, uint32_t kv_head,
                             uint32_t row) const {
    float* columns = splits.values.row(slot, kv_head, row) + key_in_tile(0, 0);
#pragma unroll
    for (int block = 0; block < VALUE_DIM / 8; ++block)
      store_word(columns + 8 * block, pair(block));
    store_word(splits.lses.row(slot, kv_head, row), lse);
  }

  // A pass through shared memory gives each lane of the row 16 adjacent bytes of every 64.
  __device__ void write(const Output& output, RowPlace at, bool exists, uint8_t* staged) const {
    constexpr int RUN_BYTES = ROW_LANES * CHUNK_BYTES, RUN_COLUMNS = RUN_BYTES / sizeof(T);
    constexpr int RUNS = ceil_div(VALUE_DIM, RUN_COLUMNS), STAGED_BYTES = 8 * RUN_BYTES;
    const int lane = lane_index(), chunk = lane % ROW_LANES;
    uint8_t* stored = staged + swizzled_offset<RUN_BYTES>(lane % 8, lane / 8 * CHUNK_BYTES);
    uint8_t* loaded = staged + swizzled_offset<RUN_BYTES>(lane / ROW_LANES, chunk * CHUNK_BYTES);
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      uint32_t pairs[ROW_LANES];
#pragma unroll
      for (int m = 0; m < ROW_LANES; ++m) {
        const float2 values = pair(run * ROW_LANES + m);
        pairs[m] = pack_pair<T>(values.x, values.y);
      }
      stmatrix(stored + run * STAGED_BYTES, pairs);
    }
    __syncwarp();
    uint4 words[RUNS];
#pragma unroll
    for (int run = 0; run < RUNS; ++run) words[run] = load_word<uint4>(loaded + run * STAGED_BYTES);
    if (!exists) return;
    T* columns = at.in(output.out) + 8 * chunk;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const int start = run * RUN_COLUMNS;
      if (start + 8 * chunk < VALUE_DIM) store_word(columns + start, words[run]);
    }
    if (output.lse && chunk == 0) store_word(at.in(output.lse), lse);
  }
};

template <int BLOCKS>
__device__ void write_results(const Params& params, const HeadPiece& piece, int warp,
                              const float (&sums)[BLOCKS][4], const Softmax& softmax) {
  const Problem& p = params.problem;
  const QueryTile tile = piece.tile;
  const int kv_head = piece.kv_head, slot = uniform(piece.slot);
  const float value_scale = head_scale(p.v_scales, p.layer(), kv_head) / WEIGHT_BOOST;
  const auto [factors, lse] = softmax.totals(value_scale);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = thread_row(warp, i);
    const ResultRow<BLOCKS> result = {sums, i, factors[i], lse[i]};
    if (slot == NOT_SPLIT) {
      uint8_t* staged = shared_memory<Shared>().results[warp];
      result.write(p.output, p.output.place(tile, kv_head, row), row < tile.num_rows, staged);
    } else if (row < tile.num_rows) {
      result.write_part(params.splits, slot, kv_head, row);
    }
    __syncwarp();
  }
}
