// out = epilogue(x weight^T) on the portable GEMM's tiles and mma.sync, fed by TMA. For the cards
// that have TMA but no wgmma.
//
// A step is one 128-byte line of each row. The block's first thread asks for it as two or three
// boxes, so the warps spend neither instructions nor registers on copies. They meet only on the
// ring's mbarriers, unless scales pass through shared memory. There is no producer warp: a ninth
// would leave each thread 168 registers.
//
// Constants: those of linear/core.cuh.

#include "common/pipeline.cuh"
#include "common/ptx/sync.cuh"
#include "common/ptx/tma.cuh"
#include "linear/bands.cuh"
#include "linear/core.cuh"

static_assert(USES_TMA && !NORMALIZES && !WEIGHT_IS_WINT2);
static_assert(STEP_BYTES<XFormat> == LINE_BYTES && STEP_BYTES<WeightFormat> == LINE_BYTES);

struct Params {
  TensorMap x;       // [batch, token, stored element]
  TensorMap weight;  // [batch, feature, stored element], in boxes of BLOCK_OUTPUTS rows
  Problem problem;
  int weight_batches;  // 1 if all batches share a matrix
};

class BoxFeed {
 public:
  __device__ BoxFeed(const Params& p, const Tile& tile) : p(p), tile(tile) {
    if (threadIdx.x == 0) {
      prefetch_tensor_map(p.x);
      prefetch_tensor_map(p.weight);
      pipeline().init(1, THREADS / WARP_SIZE);
    }
    __syncthreads();
  }

  __device__ void load(StepTiles& to, int step) {
    if (threadIdx.x == 0) {
      const int column = step * (LINE_BYTES / sizeof(XFormat::Stored));
      const int matrix = min(tile.weight_batch(), p.weight_batches - 1);
      Mbarrier& landed = pipeline().acquire(loaded);
      landed.arrive_expecting(sizeof to);
      tma_load(to.xs.data, p.x, {tile.batch, tile.first_token, column}, landed);
#pragma unroll
      for (int part = 0; part < OUTPUT_FEATURES; ++part) {
        const int feature = part * p.problem.outputs + tile.first_output;
        tma_load(to.weights.at(part * BLOCK_OUTPUTS, 0), p.weight, {matrix, feature, column},
                 landed);
      }
    }
    __syncwarp();
    loaded.advance();
  }

  __device__ void wait() {
    pipeline().wait_filled(read);
    if (X_GROUP > 0 || WEIGHT_GROUP > 0 || X_HAS_ZEROS || WEIGHT_HAS_ZEROS) __syncthreads();
  }

  __device__ void release() {
    __syncwarp();
    if (lane_index() == 0) pipeline().release(read);
    read.advance();
  }

 private:
  __device__ static Pipeline<STAGES>& pipeline() {
    using Ring = decltype(Shared::ring);
    static_assert(sizeof(Ring::tiles) + sizeof(Ring::groups) >= sizeof(Shared::sums));
    return *reinterpret_cast<Pipeline<STAGES>*>(shared_memory<Shared>().ring.barriers);
  }

  const Params& p;
  const Tile& tile;
  Slot<STAGES> loaded = {}, read = {};
};

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    linear_tma(const __grid_constant__ Params p) {
  const Problem& problem = p.problem;
  if constexpr (HAS_LAYER) wait_for_prior_kernel();
  const Tile tile = tile_in_bands(problem, ceil_div(problem.depth, STEP_DEPTH));
  WeightLoader weights = weight_loader(problem, tile);
  BoxFeed feed(p, tile);
  wait_for_prior_kernel();

  multiply_tile(problem, tile, weights, &feed);
  store_results(problem, tile);
}
