// The GEMV: a product of one token, with one block on each SM. Memory bounds its speed, and with
// 4-bit codes their decoding does too.
//
// Producer warps stream the block's share of the weight through a ring, from before the kernel
// ahead has ended. Consumer warps hold x, divide the depth, and leave their sums in shared memory.
// The producers add those in a fixed order and apply the epilogue.
//
// The ring takes most of the SM's shared memory. Were there room for two blocks, the next kernel's
// would start sooner, but two on some SMs and none on others. On an H200, decode steps then took
// 10 to 39% longer.
#pragma once

#include "linear/epilogue.cuh"
#include "linear/lossless.cuh"
#include "linear/sm90/gemv/consumer.cuh"
#include "linear/sm90/gemv/held_x.cuh"
#include "linear/sm90/gemv/producer.cuh"

__device__ inline bool is_consumer() { return threadIdx.x < CONSUMER_THREADS; }

__device__ inline void init_barriers() {
  if (threadIdx.x == CONSUMER_THREADS) {
    shared().summed.init(WARPS);
    shared().ring.init(1, WARPS);
  }
  __syncthreads();
}

// By the consumers: asks L2 for the small arrays that the block would otherwise wait for.
template <typename AnyShare>
__device__ void prefetch_small_arrays(const Problem& problem, const AnyShare& share) {
  if (NORMALIZES && blockIdx.x == 0 && threadIdx.x == 0) {
    prefetch_l2(problem.norm_weight, problem.depth * sizeof(T));
  }
  prefetch_escapes(problem);
  for (int row = threadIdx.x; row < share.rows(); row += CONSUMER_THREADS) {
    const int feature = weight_row(problem, share, row);
    if (HAS_BIAS) prefetch_l2(problem.bias.row(share.matrix) + feature);
    if (WeightFormat::HAS_ROW_SCALES) {
      prefetch_l2(problem.weight.scale_address(share.matrix, feature, 0));
    }
  }
}

__device__ inline void consume(const Problem& problem, const Share& share) {
  Consumer consumer(problem);
  hold_x(problem);
  for (int strip = 0; strip < share.strips(); ++strip) consumer.multiply_strip(strip);
  __syncwarp();
  if (lane_index() == 0) shared().summed.arrive();
}

// By the producers: calls `use(output, sums)` for each vector of outputs. `sums()` waits for the
// consumers, so what comes before that call costs no time.
template <typename Use>
__device__ void for_each_output(const Share& share, Use use) {
  for (int column = (threadIdx.x - CONSUMER_THREADS) * OUT_VECTOR; column < share.outputs;
       column += PRODUCERS * WARP_SIZE * OUT_VECTOR) {
    use(share.first_output + column, [&] {
      shared().summed.wait(0);
      OutputSums<OUT_VECTOR> sums = {};
#pragma unroll
      for (const auto& of_warp : shared().sums) sums.add(of_warp + column, share.outputs);
      return sums;
    });
  }
}
