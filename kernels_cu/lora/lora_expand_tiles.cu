// The update of expand.cuh for many rows. A block takes ROW_WARPS tiles, which so share its columns
// of b, and goes through the matrices that occur in them. It takes many such blocks on an SM to
// cover the latency of y, and then their instructions bound the speed.
//
// Constants: those of expand.cuh, ROW_WARPS.

#include "common/ptx/sync.cuh"
#include "common/run_stage.cuh"
#include "lora/expand.cuh"

constexpr bool HAS_FLOATS = sizeof(Low) == 4 || sizeof(Weight) == 4;
constexpr int MIN_BLOCKS = (HAS_FLOATS ? 256 : 512) / THREADS;  // 255 or 128 registers each
constexpr int BLOCK_ROWS = ROW_WARPS * TILE_ROWS;
constexpr int BLOCK_COLUMNS = THREADS / WARP_SIZE / ROW_WARPS * WARP_COLUMNS;
constexpr int STAGE_RANKS = DEPTH_RUN == RUN && !HAS_FLOATS ? 2 * DEPTH_STEP : DEPTH_STEP;

struct Shared {
  RunStage<T, BLOCK_ROWS, BLOCK_COLUMNS> y;
  RunStage<Low, BLOCK_ROWS, STAGE_RANKS> low;
  RunStage<Weight, BLOCK_COLUMNS, STAGE_RANKS> b;
};

struct Block {
  const Params& p;
  Shared& shared = shared_memory<Shared>();
  const Columns columns{p, blockIdx.x % p.stretches, BLOCK_COLUMNS};
  const int first_row = blockIdx.x / p.stretches * BLOCK_ROWS;
  const int height = p.adapters.num_rows - first_row;
  // Of the warp, within the block.
  const int tile = own_warp() % ROW_WARPS, first_column = own_warp() / ROW_WARPS * WARP_COLUMNS;

  __device__ int own_row(int run) const { return tile * TILE_ROWS + run * RUN_ROWS + run_row(); }

  // Rows of other groups come too, here and in `multiply`. What they give is not used.
  __device__ void fetch_y() const {
    const T* corner = p.y.row(first_row) + columns.first;
    shared.y.fill<Y_PIECE>(corner, p.y.strides[0], columns.width, height);
  }

  __device__ void add_step(Update& update, int first_rank, int start) const {
    Operands step;
#pragma unroll
    for (int run = 0; run < ROW_RUNS; ++run) {
      step.rows[run] = update.operand(run, shared.low.run<DEPTH_RUN>(own_row(run), start));
    }
#pragma unroll
    for (int i = 0; i < FEATURE_TILES; ++i) {
      const int column = first_column + thread_column() + tile_column(i);
      step.weights[i] = shared.b.run<DEPTH_RUN>(column, start);
    }
    update.add(step, first_rank + start);
  }

  __device__ void multiply(Update& update, const Group& group) const {
    const Low* low = p.low.row(first_row, columns.part);
    const Weight* b = p.b.row(group.adapter, group.expert, columns.first);
    for (int r = 0; r < group.rank; r += STAGE_RANKS) {
      shared.low.fill<RUN>(low + r, p.low.strides[0], group.rank - r, height);
      shared.b.fill<PIECE>(b + r, p.b.strides[2], group.rank - r, columns.width);
      cp_async_commit();
      cp_async_wait<0>();
      __syncthreads();
#pragma unroll 1
      for (int i = 0; group.members && i < min(group.rank - r, STAGE_RANKS); i += DEPTH_STEP) {
        add_step(update, r, i + depth_start());
      }
      __syncthreads();
    }
  }

  __device__ void expand(const Group& group) const {
    Update update(p, group, columns.part);
    multiply(update, group);
#pragma unroll
    for (int run = 0; run < ROW_RUNS; ++run) {
      if (!group.has(run)) continue;
      T* y = p.y.row(group.rows[run]) + columns.first;
#pragma unroll
      for (int i = 0; i < Y_RUNS; ++i) {
        const int start = first_column + i * RUN_STEP + run_start();
        const Run<T> sums = update.applied_to(shared.y.run(own_row(run), start), run, i);
        store_run<Y_PIECE>(y, start, columns.width, sums);
      }
    }
  }
};

// Those of a block's rows, -1 for the rest. Every warp has all, so they agree without a barrier.
struct Matrices {
  int of_tiles[ROW_WARPS];

  __device__ explicit Matrices(const Block& block) {
#pragma unroll
    for (int i = 0; i < ROW_WARPS; ++i) {
      of_tiles[i] = block.p.adapters.matrix_of(block.first_row + i * TILE_ROWS + lane_index());
    }
  }

  // Takes one out and gives it, or -1 if none is left. `members` become its rows in this tile.
  __device__ int take(int tile, uint32_t& members) {
    uint32_t least = of_tiles[0];
#pragma unroll
    for (int i = 1; i < ROW_WARPS; ++i) least = min(least, uint32_t(of_tiles[i]));
    const int matrix = __reduce_min_sync(FULL_WARP, least);
#pragma unroll
    for (int i = 0; i < ROW_WARPS; ++i) {
      const uint32_t rows = __ballot_sync(FULL_WARP, of_tiles[i] == matrix);
      if (i == tile) members = rows;
      if (of_tiles[i] == matrix) of_tiles[i] = -1;
    }
    return matrix;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    lora_expand_tiles(const __grid_constant__ Params p) {
  const Block block{p};
  release_next_kernel();
  wait_for_prior_kernel();

  block.fetch_y();
  Matrices matrices(block);
  uint32_t members;
  for (int matrix; (matrix = matrices.take(block.tile, members)) >= 0;) {
    Group group = p.adapters.group_of(matrix);
    group.take_rows(block.first_row + block.tile * TILE_ROWS, members);
    if (group.rank > 0) block.expand(group);
  }
  cp_async_commit();
  cp_async_wait<0>();  // for y, if nothing has used it
}
