// out = epilogue(x . weight^T) on Hopper: see linear/problem.cuh for the product.
//
// A persistent GEMM, RESIDENTS blocks per SM, with warp specialization:
//   consumers   one to three warpgroups multiply with wgmma (products.cuh), then finish and
//               store their results (results.cuh)
//   producer    one thread keeps a ring of stages filled, by TMA (loads.cuh)
//   helpers     three warps stage scales and biases (factors.cuh), and gathered rows
// The roles share nothing but a sequence of Tiles (schedule.cuh), so the next tile's loads
// overlap this one's epilogue.
//
// With up to about 200 tokens, reading the weights bounds the speed. With more, the tensor cores
// do, and in a long run the card's power limit.
//
// Constants: RESIDENTS.

#include "common/ptx/sync.cuh"
#include "linear/sm90/decoding.cuh"
#include "linear/sm90/factors.cuh"
#include "linear/sm90/loads.cuh"
#include "linear/sm90/promoting.cuh"
#include "linear/sm90/recoding.cuh"
#include "linear/sm90/results.cuh"
#include "linear/sm90/schedule.cuh"
#include "linear/sm90/unpacking.cuh"

// The consumers take what the last warpgroup leaves of the registers that the block starts with.
constexpr int FIRST_REGISTERS = 65536 / (RESIDENTS * THREADS) / 8 * 8;
constexpr int PRODUCER_REGISTERS = RESIDENTS > 1 ? 48 : 56;
constexpr int CONSUMER_REGISTERS =
    ((CONSUMERS + 1) * FIRST_REGISTERS - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8;

struct Params {
  TensorMap x;
  TensorMap weights;
  TensorMap out;
  Problem problem;
  Schedule schedule;
  uint32_t x_rows;
  int early_steps;  // whose weights may be read before the prior kernel ends
};

template <typename Sums>
__device__ void sum_tile(Sums& sums, Consumer& consumer, const Problem& problem, const Tile& tile) {
  if constexpr (METHOD == Method::direct) sum_directly(sums, consumer, tile.steps);
  if constexpr (METHOD == Method::promoted) sum_promoting(sums, consumer, tile.steps);
  if constexpr (METHOD == Method::recoded) sum_recoding(sums, consumer, tile.steps);
  if constexpr (WeightFormat::IS_LOSSLESS) {
    sum_unpacking(sums, consumer, tile, problem.escapes);
  } else if constexpr (METHOD == Method::decoded) {
    sum_decoding(sums, consumer, tile.steps);
  }
}

// The width is part of the wgmma instruction, so each has a main loop of its own. It needs sums of
// its own too: ptxas serializes products of several widths on the same registers.
template <int PARTS = 1>
__device__ void sum_filled_parts(Sums& sums, Consumer& consumer, const Problem& problem,
                                 const Tile& tile) {
  if constexpr (TOKEN_PARTS == 1) {
    sum_tile(sums, consumer, problem, tile);
  } else if (PARTS == TOKEN_PARTS || tile.parts() <= PARTS) {
    Accumulator<PARTS * PART_TOKENS, Sum> filled;
    define_sums(filled);
    sum_tile(filled, consumer, problem, tile);
    sums = Sums::of([&](int i) { return i < filled.ENTRIES ? filled[i] : 0; });
  } else if constexpr (PARTS < TOKEN_PARTS) {
    sum_filled_parts<PARTS + 1>(sums, consumer, problem, tile);
  }
}

__device__ inline void consume(const Params& p, int warp) {
  Consumer consumer = {warp};
  Writer writer = {p.problem, p.out, warp};
  p.schedule.for_each_tile([&](const Tile& tile) {
    if (GROUPED && Strip(warp / 4 * 4).first_token >= tile.group_tokens) {
      consumer.skip(tile.steps);
      return writer.skip();
    }
    Sums sums;
    define_sums(sums);
    sum_filled_parts(sums, consumer, p.problem, tile);
    writer.write(sums, tile, shared().stages[SPLITS > 1 ? STAGES - 1 : consumer.held]);
  });
  consumer.release_held();
  tma_store_wait<0>();
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENTS)
    linear_sm90(const __grid_constant__ Params p) {
  constexpr int PRODUCER_WARP = CONSUMER_WARPS;
  constexpr bool KNOWS_WEIGHTS = !GROUPED && !HAS_LAYER;  // before the prior kernel ends
  const int warp = warp_index();
  Producer producer = {p.x, p.weights, p.x_rows, p.schedule.token_tiles == 1,
                       min(p.early_steps, STAGES)};
  const auto first_tile = [&] {
    return p.schedule.tile(blockIdx.x / CLUSTER, p.schedule.token_tiles);
  };
  if (warp == 0 && elect_one()) shared().init_barriers();
  if (warp == 1 && STORES_PANELS && elect_one()) prefetch_tensor_map(p.out);
  if (warp == 2 && !KNOWS_WEIGHTS && elect_one()) prefetch_tensor_map(p.weights);
  if (warp == 3 && !KNOWS_WEIGHTS && !GATHERS && elect_one()) prefetch_tensor_map(p.x);
  if (warp == PRODUCER_WARP && KNOWS_WEIGHTS && elect_one()) producer.prefetch(first_tile());
  __syncthreads();
  if constexpr (CLUSTER > 1) cluster_sync_relaxed();
  release_next_kernel();
  if (warp == PRODUCER_WARP && KNOWS_WEIGHTS && p.early_steps > 0 && elect_one())
    producer.load_early(first_tile());
  wait_for_prior_kernel();

  if (warp < CONSUMER_WARPS) {
    if constexpr (CONSUMERS > 1) grow_registers<CONSUMER_REGISTERS>();
    consume(p, warp);
  } else {
    if constexpr (CONSUMERS > 1) shrink_registers<PRODUCER_REGISTERS>();
    if (warp > PRODUCER_WARP) {
      Helper helper = {p.problem, int(threadIdx.x) - (PRODUCER_WARP + 1) * WARP_SIZE};
      if (HAS_HELPERS) p.schedule.for_each_tile([&](const Tile& tile) { helper.load(tile); });
      if (GATHERS) {  // their arrivals are still owed
        cp_async_commit();
        cp_async_wait<0>();
      }
    } else if (elect_one()) {
      p.schedule.for_each_tile([&](const Tile& tile) { producer.load(tile); }, true);
      producer.outlast_peers();
    }
  }
}
