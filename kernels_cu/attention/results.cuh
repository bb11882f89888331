// How the portable kernel's results leave a warp's registers: at once if the warp has seen all of a
// piece's keys, and else through shared memory, where those of the key warps merge.
#pragma once

#include "attention/products.cuh"

// Calls visit(row, column) for each run of RESULT_COLUMNS in so many rows, one to a thread.
template <typename Visit>
__device__ void for_each_run(uint32_t num_rows, Visit visit) {
  constexpr uint32_t ROW_THREADS = PART_COLUMNS / RESULT_COLUMNS;
  for (uint32_t i = threadIdx.x; i < num_rows * ROW_THREADS; i += THREADS) {
    visit(i / ROW_THREADS, i % ROW_THREADS * RESULT_COLUMNS);
  }
}

__device__ State<RESULT_COLUMNS> merge_key_warps(const Results& results, int row, int column) {
  State<RESULT_COLUMNS> parts[KEY_WARPS];
#pragma unroll
  for (int i = 0; i < KEY_WARPS; ++i) {
    parts[i] = {load<RESULT_COLUMNS>(&results.values[i][row][column]), results.masses[i][row]};
  }
  return KEY_WARPS == 1 ? parts[0] : merge(parts);
}

struct WarpResults {
  Values values[SLABS];
  Mass masses[2 * SLABS];

  // By the whole block, which may then call `merge_key_warps`. Its inputs are lost.
  __device__ __forceinline__ void stage(Results& results, int first_row, int num_rows) {
    const WarpPlace warp;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) {
      const uint32_t row = warp.thread_row(i) - first_row;
      if (row >= num_rows) continue;
      float* columns = results.values[warp.key_warp][row] + warp.column;
#pragma unroll
      for (int j = 0; j < WARP_COLUMNS / ROW_LANES; ++j) {
        const int channel =
            WIDENS ? channel_of(j / 2, Values::column(j % 2)) : Values::column(j / 2 * 4 + j % 2);
        columns[channel] = values[i / 2].in_row(i % 2, j);
      }
      if (warp.column == 0 && threadIdx.x % ROW_LANES == 0)
        results.masses[warp.key_warp][row] = masses[i];
    }
    __syncthreads();
  }

  // By the whole block: writer(row)(column, state) for each run of RESULT_COLUMNS in so many rows.
  template <typename Writer>
  __device__ __forceinline__ void hand_out(Results& results, int num_rows, Writer writer) {
    if constexpr (KEY_WARPS == 1) {
      const WarpPlace warp;
#pragma unroll
      for (int i = 0; i < 2 * SLABS; ++i) {
        constexpr int RUNS = WARP_COLUMNS / FRAGMENT;
        State<RESULT_COLUMNS> states[RUNS];
#pragma unroll
        for (int index = 0; index < RUNS; ++index) states[index] = {run(i, index), masses[i]};
        if (warp.thread_row(i) >= num_rows) continue;
        const auto write = writer(warp.thread_row(i));
#pragma unroll
        for (int index = 0; index < RUNS; ++index) {
          const int column = warp.column + run_column(index);
          if (VALUE_COLUMNS == PART_COLUMNS || column < PART_COLUMNS) write(column, states[index]);
        }
      }
    } else {
#pragma unroll
      for (int first = 0; first < TILE_ROWS; first += RESULT_ROWS) {
        const int count = min(max(num_rows - first, 0), RESULT_ROWS);
        stage(results, first, count);
        for_each_run(count, [&](int row, int column) {
          const auto state = merge_key_warps(results, row, column);
          writer(first + row)(column, state);
        });
      }
    }
  }

 private:
  // Of a thread's run in each fragment.
  __device__ static int run_column(int index) {
    const int lane = threadIdx.x % ROW_LANES;
    constexpr int CHUNK_FRAGMENTS = PACKING<Cached>;
    if (WIDENS)
      return index / CHUNK_FRAGMENTS * CHUNK_CODES + 2 * lane * UNIT_CODES +
             index % CHUNK_FRAGMENTS * RESULT_COLUMNS;
    return index * FRAGMENT + lane % 2 * 8 + lane / 2 * RESULT_COLUMNS;
  }

  // By the whole warp. Codes widen to whole runs; else neighbours swap a pair of columns.
  __device__ Vector<float, RESULT_COLUMNS> run(int i, int index) {
    const auto entry = [&](int j) { return values[i / 2].in_row(i % 2, j); };
    const bool is_odd = threadIdx.x % 2;
    Vector<float, RESULT_COLUMNS> run;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      if constexpr (PACKING<Cached> == 2) {
        run[j] = entry(index / 2 * 8 + 2 * j + index % 2);
        run[2 + j] = entry(index / 2 * 8 + 4 + 2 * j + index % 2);
      } else if constexpr (WIDENS) {
        run[j] = entry(4 * index + 2 * j);
        run[2 + j] = entry(4 * index + 2 * j + 1);
      } else {
        const float left = entry(4 * index + j), right = entry(4 * index + 2 + j);
        const float other = __shfl_xor_sync(FULL_WARP, is_odd ? left : right, 1);
        run[j] = is_odd ? other : left;
        run[2 + j] = is_odd ? right : other;
      }
    }
    return run;
  }
};
