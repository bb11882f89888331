// The Hopper core's main loops, which a consumer warpgroup runs once per tile. METHOD is one of:
//   direct     16-bit operands, or int8 without groups: the tensor cores do it all
//   promoted   FP8, or int8 in groups: each step's sums are scaled and added up in float32
//   decoded    quantized weights for a 16-bit x: they become T, group scales and all, in registers
//
// Constants: OperandA, OperandB, Partial (the types that the tensor cores take and give).
#pragma once

#include "common/ptx/tma.cuh"
#include "linear/hopper_shared.cuh"

// A filled stage, with this warpgroup's first block of A.
struct Step {
  Slot<STAGES> slot;
  MatrixDescriptor a;
  MatrixDescriptor b;

  template <typename Value>
  __device__ void start_products(Value (&sums)[THREAD_SUMS], int block, bool accumulate) const {
#pragma unroll
    for (int byte = 0; byte < X_STEP_BYTES; byte += WGMMA_K_BYTES) {
      wgmma<OperandA, OperandB>(sums, a + (block * WGMMA_M * X_STEP_BYTES + byte), b + byte,
                                accumulate || byte > 0);
    }
  }
};

// Tells every block that loads into a stage that this warp has done with it.
__device__ inline void release_stage(Slot<STAGES> slot) {
  if (lane_index() >= PEERS) return;
  if constexpr (PEERS == 1) {
    shared().stage_ring.release(slot);
  } else {
    shared().stage_ring.release_to(slot, lane_index());
  }
}

// A warp's place in the ring. It keeps each tile's last stage for the results to pass through, and
// hands it back early in the next tile, so the results leave while the tensor cores work.
struct Consumer {
  int warp;
  Slot<STAGES> slot;
  Slot<STAGES> kept;
  bool keeps_stage;
  Slot<CHUNKS> chunk_slot;

  __device__ Step take_step() {
    const Stage& stage = shared().stages[slot.stage];
    const uint32_t own_bytes = warp / 4 * A_BLOCKS * WGMMA_M * X_STEP_BYTES;
    const Step step = {slot, k_major(WEIGHTS_ARE_A ? stage.weights : stage.x) + own_bytes,
                       k_major(WEIGHTS_ARE_A ? stage.x : stage.weights)};
    shared().stage_ring.wait_filled(slot);
    slot.advance();
    return step;
  }

  // The words of the tile's step of this index, to be read before release_groups.
  __device__ const GroupWords* take_groups(uint32_t index) {
    if (HAS_CHUNKS && index % CHUNK_STEPS == 0) shared().chunk_ring.wait_filled(chunk_slot);
    return shared().chunks[chunk_slot.stage].groups + index % CHUNK_STEPS * STEP_GROUPS;
  }

  __device__ void release_groups(uint32_t index, int steps) {
    if (!HAS_CHUNKS || (index % CHUNK_STEPS < CHUNK_STEPS - 1 && index < steps - 1)) return;
    warp_arrive(shared().chunk_ring.emptied[chunk_slot.stage]);
    chunk_slot.advance();
  }

  // For a consumer whose rows all lie past a group's end. It leaves the tensor cores to the other.
  __device__ void skip(int steps) {
    hand_back();
#pragma unroll 1
    for (int index = 0; index < steps; ++index) {
      const Slot<STAGES> taken = take_step().slot;
      take_groups(index);
      release_groups(index, steps);
      __syncwarp();
      release_stage(taken);
    }
  }

  __device__ void keep(Slot<STAGES> last) {
    hand_back();
    kept = last;
    keeps_stage = true;
  }

  __device__ void hand_back() {
    if (!keeps_stage) return;
    tma_store_wait<(SPARE_PANELS > 0)>();
    __syncwarp();
    release_stage(kept);
    keeps_stage = false;
  }
};

// A step's products are queued while the last one's still run.
template <typename Sums>
__device__ void sum_directly(Sums& sums, Consumer& consumer, int steps) {
  Slot<STAGES> previous;
#pragma unroll 1
  for (int index = 0; index < steps; ++index) {
    const Step step = consumer.take_step();
    wgmma_fence();
#pragma unroll
    for (int block = 0; block < A_BLOCKS; ++block)
      step.start_products(sums[block], block, index > 0);
    wgmma_commit();
    wgmma_wait<1>();
    if (index > 0) release_stage(previous);
    if (index == 0) consumer.hand_back();
    previous = step.slot;
  }
  wgmma_wait<0>();
  pin_registers(sums);
  consumer.keep(previous);
}

// What one step's sums are multiplied by, for each of this thread's tokens, and gates and ups.
struct StepScales {
  float scales[A_BLOCKS][TOKEN_GROUPS][2][OUTPUT_FEATURES];

  __device__ void read(const GroupWords& words, int warp) {
#pragma unroll
    for (int i = 0; i < A_BLOCKS * TOKEN_GROUPS * 2; ++i) {
      const int block = i / (2 * TOKEN_GROUPS), t = i / 2 % TOKEN_GROUPS, j = i % 2;
      const float x_scale = XFormat::GROUP > 0
                                ? __uint_as_float(words.rows[Fragment(warp, block).token(t, j)])
                                : 1.0f;
#pragma unroll
      for (int part = 0; part < OUTPUT_FEATURES; ++part) {
        scales[block][t][j][part] =
            x_scale * (WeightFormat::GROUP > 0 ? words.weight_scales[part] : 1.0f);
      }
    }
  }

  __device__ void add(Sums& sums, int block, const Partial (&partial)[THREAD_SUMS]) const {
#pragma unroll
    for (int i = 0; i < THREAD_SUMS; ++i) {
      const int t = i / 2 % TOKEN_GROUPS, f = i / (2 * TOKEN_GROUPS), j = i % 2,
                at = sum_index(t, f, j);
      sums[block][at] += scales[block][t][j][f % OUTPUT_FEATURES] * partial[at];
    }
  }
};

// FP8 tensor cores keep only about 14 bits of a sum, so they are not left to sum more than a step.
// While one consumer adds, the other has the tensor cores. That leaves no time for anything else
// between a wait and the next products, so all the rest is done before the wait.
template <typename Sums>
__device__ void sum_promoting(Sums& sums, Consumer& consumer, int steps) {
#pragma unroll
  for (int i = 0; i < A_BLOCKS * THREAD_SUMS; ++i) sums[i / THREAD_SUMS][i % THREAD_SUMS] = 0;
  Step step, next = consumer.take_step();
#pragma unroll 1
  for (int index = 0; index < steps; ++index) {
    const Slot<STAGES> previous = step.slot;
    step = next;
    StepScales scales;
#pragma unroll
    for (int block = 0; block < A_BLOCKS; ++block) {
      Partial partial[THREAD_SUMS];
      wgmma_fence();
      step.start_products(partial, block, false);
      wgmma_commit();
      if (block == 0) {
        if (index > 0) release_stage(previous);
        scales.read(*consumer.take_groups(index), consumer.warp);
      }
      if (block == A_BLOCKS - 1) {
        consumer.release_groups(index, steps);
        if (index == 0) consumer.hand_back();
        if (index < steps - 1) next = consumer.take_step();
      }
      wgmma_wait<0>();
      pin_registers(partial);
      scales.add(sums, block, partial);
    }
  }
  consumer.keep(step.slot);
}
