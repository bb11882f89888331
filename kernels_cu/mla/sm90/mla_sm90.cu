// out = softmax(scores(q k^T + latent_q v^T)) v on wgmma, where k is a token's 64 rotary channels,
// or none, and v its 256 or 512 latent ones. The pieces are those that schedule.cuh deals out.
//
// 64 rows of results would fill a warpgroup's registers twice, hence this warp specialization:
//   producer  copies queries, and tiles of keys through two buffers. It widens 8-bit codes.
//   scorer    computes the weights, hands them over, and sums the first half of the columns.
//   follower  sums the second half.
// Memory bounds it up to 64 rows a request, and beyond that the scorer's chain of products.
//
// Constants: those of block.cuh.

#include "mla/sm90/block.cuh"
#include "mla/sm90/consumers.cuh"

// Together they are the 168 a thread that a block of three warpgroups starts with.
constexpr int SCORER_REGISTERS = WIDENS ? 224 : 240, FOLLOWER_REGISTERS = WIDENS ? 176 : 192;
constexpr int PRODUCER_REGISTERS = WIDENS ? 104 : 72;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    mla_sm90(const __grid_constant__ Params params) {
  start_block(params);
  wait_for_prior_kernel();

  const Share found = own_share(params);
  const Share& share = SPLITS_KEYS && WIDENS ? set_aside(found) : found;
  if (warpgroup_index() == 0) {
    shrink_registers<PRODUCER_REGISTERS>();
    produce<TypeIf<WIDENS, Widener<WidenedRow>, Copier<Cached>>>(params, share);
  } else if (warpgroup_index() == 1) {
    grow_registers<SCORER_REGISTERS>();
    play<Scorer>(params, share);
  } else {
    grow_registers<FOLLOWER_REGISTERS>();
    write_padding<GROUP_WARPS>(params.problem,
                               warp_index() % GROUP_WARPS);  // while the first keys come
    play<Follower>(params, share);
  }
  end_block();
}
