// The GEMV's producers, which take turns at filling a stage. Each row's codes are one bulk copy.
// Scales and zero points pass through registers, so they may have any type and strides.
#pragma once

#include "common/ptx/tma.cuh"
#include "linear/sm90/gemv/layout.cuh"

// A lane's part of a stage's tables: every other entry of one row.
class TablePart {
 public:
  __device__ TablePart(const Problem& problem, int matrix, int feature, int step) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int k = min(step * STEP_DEPTH + entry(i) * SPAN, problem.depth - 1);
      const WeightScale* scale = problem.weight.scale_address(matrix, feature, k);
      if (WeightFormat::IS_LOSSLESS) scale += entry(i);
      if (HAS_SCALES) scales[i] = load_word<ScaleBits>(scale);
      zeros[i] = problem.weight.zero(matrix, feature, k);
    }
  }

  __device__ void write(Stage& stage) const {
#pragma unroll
    for (int i = 0; i < COUNT && entry(i) < ENTRIES; ++i) {
      const int index = entry(i) * TABLE_PITCH + lane_index() % STRIP_ROWS;
      if constexpr (WeightFormat::IS_LOSSLESS) {
        stage.scales[index] = __uint_as_float(scales[i]);
      } else if constexpr (HAS_SCALES) {
        stage.scales[index] = to_float(Vector<WeightScale, 1>{ScaleBits(scales[i])}[0]);
      }
      if (WEIGHT_HAS_ZEROS) stage.terms[index] = quick_zero_term<WeightFormat>(zeros[i]);
    }
  }

 private:
  using ScaleBits = WidestWord<sizeof(WeightScale)>::Type;
  static constexpr int COUNT = ceil_div(ENTRIES, 2);

  __device__ static int entry(int i) { return 2 * i + threadIdx.x / STRIP_ROWS % 2; }

  uint32_t scales[COUNT];  // each fills a register, or its load would be waited for at once
  int zeros[COUNT];
};

template <typename AnyShare>
class Producer {
 public:
  __device__ Producer(const Problem& problem, const AnyShare& share)
      : problem(problem), share(share), total(share.strips() * STEPS) {}

  // Safe before wait_for_prior_kernel. Only a constant weight then comes further than L2.
  __device__ void start(bool is_constant) {
    if (is_constant) return fill_until(min(total, STAGES));
    if (next >= total) return;
    const Piece piece = locate(next);
    if (lane_index() < piece.rows) prefetch_l2(piece.codes, piece.row_bytes);
  }

  __device__ void finish() { fill_until(total); }

 private:
  // What a stage takes of the weight, and this lane's row of it. Rows past the last repeat that
  // one.
  struct Piece {
    int step, rows, feature;
    uint32_t row_bytes;
    const uint8_t* codes;
  };

  __device__ Piece locate(uint32_t index) const {
    const int step = index % STEPS, first_row = index / STEPS * STRIP_ROWS;
    const int rows = min(share.rows() - first_row, STRIP_ROWS);
    const int row = first_row + min(int(lane_index() % STRIP_ROWS), rows - 1);
    const int feature = weight_row(problem, share, row);
    const uint32_t depth = min(problem.depth - step * STEP_DEPTH, STEP_DEPTH);
    const void* codes = problem.weight.values.row(share.matrix, feature);
    return {step, rows, feature, depth * WeightFormat::BITS / 8,
            static_cast<const uint8_t*>(codes) + step * STEP_BYTES};
  }

  __device__ void fill_until(uint32_t end) {
#pragma unroll 1
    for (; next < end; next += PRODUCERS) {
      const Piece piece = locate(next);
      const TablePart table(problem, share.matrix, piece.feature, piece.step);
      const Slot<STAGES> slot = {next % STAGES, next / STAGES % 2};
      Stage& stage = shared().stages[slot.stage];
      Mbarrier& landed = shared().ring.acquire(slot);
      if (lane_index() < piece.rows) {
        uint8_t* row = stage.codes + lane_index() * CODE_PITCH;
        tma_load_streaming(row, piece.codes, piece.row_bytes, landed);
      }
      table.write(stage);
      __syncwarp();
      if (lane_index() == 0) landed.arrive_expecting(piece.rows * piece.row_bytes);
    }
  }

  const Problem& problem;
  const AnyShare& share;
  const int total;                                  // pieces, of all producers
  uint32_t next = threadIdx.x / WARP_SIZE - WARPS;  // of this one
};
