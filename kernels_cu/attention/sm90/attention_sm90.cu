// out = softmax(scores(q k^T)) v on wgmma, for the layouts and features of problem.cuh.
//
// A persistent kernel with warp specialization, as in FlashAttention-3. One block on each SM draws
// pieces from the queues that plan_pieces.cu filled. Its first warpgroup copies (producer.cuh), and
// each of the other two computes 64 rows (consumer.cuh). Tensor cores bound it, or in FP8 softmax.
//
// Further constants: Q_STAGES (buffers for q), Q_IN_REGISTERS, BOX_KEYS (how many keys TMA moves at
// once; 0 if it cannot be used), K_HAS_ZEROS and V_HAS_ZEROS (zero points).

#include "attention/padding.cuh"
#include "attention/sm90/consumer.cuh"
#include "attention/sm90/producer.cuh"

constexpr int PRODUCER_REGISTERS = 40;  // per thread; with 24 it spills
constexpr int BLOCK_REGISTERS = 65536 / THREADS / 8 * 8 * THREADS;
constexpr int CONSUMER_REGISTERS =
    (BLOCK_REGISTERS / WARPGROUP_SIZE - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8;

__device__ void init_barriers(Shared& shared) {
  shared.piece_pipeline.init(1, WARPGROUP_SIZE - WARP_SIZE);
  shared.piece_wanted.init(1);
  shared.staging.init();
  shared.q_pipeline.init(WARP_SIZE + 1, CONSUMER_WARPS * WARP_SIZE);
  shared.k_pipeline.init((WIDENS ? VALUE_WARPS : 1) * WARP_SIZE,
                         CONSUMER_WARPS * (HAS_KEY_SCALES ? WARP_SIZE : 1));
  shared.v_pipeline.init(VALUE_WARPS * (MULTIPLIES_FP8 ? 1 : WARP_SIZE), CONSUMER_WARPS);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_sm90(const __grid_constant__ Params params) {
  if (threadIdx.x == 0) init_barriers(shared_memory<Shared>());
  if (BOX_KEYS > 0 && threadIdx.x == WARP_SIZE) {
    prefetch_tensor_map(params.k_map);
    prefetch_tensor_map(params.v_map);
  }
  __syncthreads();
  wait_for_prior_kernel();
  release_next_kernel();

  if (warpgroup_index() == 0) {
    shrink_registers<PRODUCER_REGISTERS>();
    produce(params);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    // While the first piece is being drawn.
    write_padding<CONSUMER_WARPS>(params.problem, warp_index() - PRODUCER_WARPS);
    Consumer(params).run();
  }
}
