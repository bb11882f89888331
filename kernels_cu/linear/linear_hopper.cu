// out = epilogue(x . weight^T) on Hopper: see linear/problem.cuh for the product.
//
// Blocks are persistent, one per SM, and each warp has a role:
//   consumers   one or two warpgroups multiply with wgmma (hopper_products.cuh), then finish and
//               store their results (hopper_results.cuh)
//   producer    one thread keeps a ring of stages filled, by TMA (hopper_loads.cuh)
//   helpers     three warps stage scales and biases (hopper_factors.cuh), and gathered rows
// The roles share nothing but a sequence of Tiles, which this file's Schedule gives them, so the
// next tile's loads overlap this one's epilogue.
//
// With up to about 200 tokens, reading the weights bounds the speed. With more, the tensor cores
// do, and in a long run the card's power limit.

#include "common/ptx/sync.cuh"
#include "linear/hopper_decoding.cuh"
#include "linear/hopper_factors.cuh"
#include "linear/hopper_loads.cuh"
#include "linear/hopper_products.cuh"
#include "linear/hopper_results.cuh"

// Together they are the 168 a thread that a block of three warpgroups starts with.
constexpr int PRODUCER_REGISTERS = 56;
constexpr int CONSUMER_REGISTERS = 224;

// Counts clusters' tiles. They are numbered down bands of `band_height` tiles of tokens, to and
// fro, so that those at work at one time form a patch whose operands stay in L2.
// If GROUPED, the tiles of tokens are those of a list, and token_tiles is a typical group's.
struct Schedule {
  uint32_t count;
  uint32_t token_tiles;
  uint32_t feature_tiles;
  uint32_t band_height;
  uint32_t weight_batches;
  uint32_t steps;
  int last_first_token;  // The copy engine is slow past an array's end, so the last tile overlaps.
  Groups groups;

  __device__ Tile tile(uint32_t index, uint32_t token_tiles) const {
    const uint32_t batch_tiles = token_tiles * feature_tiles, batch = index / batch_tiles;
    const uint32_t band_tiles = band_height * feature_tiles,
                   band = index % batch_tiles / band_tiles;
    const uint32_t in_band = index % batch_tiles % band_tiles;
    const uint32_t height = min(band_height, token_tiles - band * band_height);
    const uint32_t row = band * band_height + in_band % height;
    const uint32_t column = band % 2 ? feature_tiles - 1 - in_band / height : in_band / height;
    const RowTile rows = GROUPED ? listed_rows(row) : counted_rows(batch, row);
    const int first_output =
        (WEIGHTS_ARE_A ? column * PEERS + peer_index() : column) * TILE_OUTPUTS;
    const int first_step = steps * split_index() / SPLITS;
    const int own_steps = steps * (split_index() + 1) / SPLITS - first_step;
    return {rows.batch, rows.weight_batch, rows.first_token, first_output,
            first_step, own_steps,         rows.tokens,      groups};
  }

  __device__ RowTile counted_rows(uint32_t batch, uint32_t row) const {
    const int first_token = (WEIGHTS_ARE_A ? row : row * PEERS + peer_index()) * TILE_TOKENS;
    return {int(min(batch, weight_batches - 1)), int(batch), min(first_token, last_first_token)};
  }

  // An entry of the list serves a cluster.
  __device__ RowTile listed_rows(uint32_t row) const {
    RowTile rows = groups.tile(row);
    const int peers_rows = WEIGHTS_ARE_A ? 0 : min(peer_index() * TILE_TOKENS, rows.tokens);
    rows.first_token += peers_rows;
    rows.tokens = min(rows.tokens - peers_rows, TILE_TOKENS);
    return rows;
  }

  // Listed tiles differ in cost. Clusters that took them in turns would drift apart, and no longer
  // share a group's matrix in L2. So the first block's producer draws a number for all the rest.
  __device__ uint32_t draw(Slot<DEALS>& slot, bool is_producer) const {
    Mbarrier& dealt = shared().dealt[slot.stage];
    uint32_t& deal = shared().deals[slot.stage];
    if (is_producer && peer_index() == 0) {
      deal = gridDim.x / CLUSTER + atomicAdd(groups.num_drawn, 1);
      for (int peer = 1; peer < PEERS; ++peer) dealt.deliver_to(peer, deal, deal);
      dealt.arrive();
    }
    dealt.wait(slot.parity);
    slot.advance();
    return deal;
  }

  template <typename Visit>
  __device__ void for_each_tile(Visit visit, bool is_producer = false) const {
    const uint32_t rows = GROUPED ? load_word<int>(groups.num_tiles) : token_tiles;
    const uint32_t end = GROUPED ? rows * feature_tiles : count;
    Slot<DEALS> slot = {};
    for (uint32_t index = blockIdx.x / CLUSTER; index < end;) {
      visit(tile(index, rows));
      index = GROUPED ? draw(slot, is_producer) : index + gridDim.x / CLUSTER;
    }
  }
};

struct Params {
  TensorMap x;
  TensorMap weights;
  TensorMap out;
  Problem problem;
  Schedule schedule;
  uint32_t x_rows;
};

__device__ inline void consume(const Params& p, int warp) {
  Consumer consumer = {warp};
  Writer writer = {p.problem, p.out, warp};
  p.schedule.for_each_tile([&](const Tile& tile) {
    if (GROUPED && Fragment(warp / 4 * 4, 0).first_token >= tile.group_tokens) {
      consumer.skip(tile.steps);
      return writer.skip();
    }
    Sums sums;
    if constexpr (METHOD == Method::direct) sum_directly(sums, consumer, tile.steps);
    if constexpr (METHOD == Method::promoted) sum_promoting(sums, consumer, tile.steps);
    if constexpr (METHOD == Method::decoded) sum_decoding(sums, consumer, tile.steps);
    writer.write(sums, tile, shared().stages[consumer.kept.stage]);
  });
  consumer.hand_back();
  tma_store_wait<0>();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    linear_hopper(const __grid_constant__ Params p) {
  constexpr int PRODUCER_WARP = CONSUMER_WARPS;
  const int warp = warp_index();
  Producer producer = {p.x, p.weights, p.x_rows, p.schedule.token_tiles == 1};
  if (warp == 0 && elect_one()) shared().init_barriers();
  if (warp == 1 && STORES_PANELS && elect_one()) prefetch_tensor_map(p.out);
  if (warp == PRODUCER_WARP && !GROUPED && elect_one()) {
    producer.prefetch(p.schedule.tile(blockIdx.x / CLUSTER, p.schedule.token_tiles));
  }
  __syncthreads();
  if constexpr (CLUSTER > 1) {
    cluster_arrive_relaxed();
    cluster_wait();
  }
  if (GROUPED) wait_for_prior_kernel();  // the next product counts on the list's being written
  release_next_kernel();
  wait_for_prior_kernel();

  if (warp < CONSUMER_WARPS) {
    if constexpr (CONSUMERS > 1) grow_registers<CONSUMER_REGISTERS>();
    consume(p, warp);
  } else {
    if constexpr (CONSUMERS > 1) shrink_registers<PRODUCER_REGISTERS>();
    if (warp > PRODUCER_WARP) {
      Helper helper = {p.problem, int(threadIdx.x) - (PRODUCER_WARP + 1) * WARP_SIZE};
      if (HAS_FACTORS || GATHERS)
        p.schedule.for_each_tile([&](const Tile& tile) { helper.load(tile); });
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
