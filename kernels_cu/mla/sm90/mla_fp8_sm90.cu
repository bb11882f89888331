// mla_sm90.cu for e4m3 queries and keys, which stay codes in shared memory. Scores are FP8
// products. Weights keep 16 bits, so the values must widen. Only a product's left side can do that
// in registers, hence results are transposed: out^T = v^T weights^T.
//
//   producer       copies queries, and tiles of keys through four buffers.
//   two followers  sum half of the columns each, for all 64 rows.
//   scorer         computes the weights, up to two tiles ahead of them.
// Memory bounds it up to 64 rows a request, and beyond that the products.
//
// Constants: those of block.cuh.

#include "mla/sm90/block.cuh"
#include "mla/sm90/code_consumers.cuh"

// Together they are the 128 a thread that a block of four warpgroups starts with.
constexpr int PRODUCER_REGISTERS = 56, FOLLOWER_REGISTERS = 184, SCORER_REGISTERS = 88;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    mla_fp8_sm90(const __grid_constant__ Params params) {
  start_block(params);
  wait_for_prior_kernel();

  const Share found = own_share(params);
  const Share& share = SPLITS_KEYS ? set_aside(found) : found;
  if (warpgroup_index() == 0) {
    shrink_registers<PRODUCER_REGISTERS>();
    produce<Copier<Cached>>(params, share);
  } else if (warpgroup_index() <= FOLLOWERS) {
    grow_registers<FOLLOWER_REGISTERS>();
    write_padding<FOLLOWERS * GROUP_WARPS>(params.problem, following_warp());
    play<CodeFollower>(params, share);
  } else {
    shrink_registers<SCORER_REGISTERS>();
    play<CodeScorer>(params, share);
  }
  end_block();
}
