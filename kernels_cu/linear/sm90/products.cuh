// The Hopper GEMM's consumers. A warpgroup runs one main loop per tile, by METHOD:
//   direct     16-bit operands, or int8 without groups: the tensor cores do it all
//   promoted   FP8, or int8 in groups: see promoting.cuh
//   decoded    quantized weights for a 16-bit x: see decoding.cuh, and unpacking.cuh
//   recoded    int4 weights for an 8-bit x: see recoding.cuh
//
// Constants: OperandA, OperandB, Partial (the types that the tensor cores take and give).
#pragma once

#include "common/ptx/tma.cuh"
#include "linear/sm90/shared.cuh"

// A stage's x or weights, as wgmma's A and B.
template <bool WEIGHTS>
__device__ auto operand(const Stage& stage) {
  if constexpr (WEIGHTS) {
    return TileOperand(stage.weights);
  } else {
    return TileOperand(stage.x);
  }
}

// A step's products, with both operands in shared memory.
struct Products {
  decltype(operand<WEIGHTS_ARE_A>({})) a;  // of the warpgroup's rows
  decltype(operand<!WEIGHTS_ARE_A>({})) b;

  __device__ Products(const Stage& stage, int warp)
      : a(operand<WEIGHTS_ARE_A>(stage).from_row(warp / 4 * WGMMA_M)),
        b(operand<!WEIGHTS_ARE_A>(stage)) {}

  // Goes on to the ring's next stage. New descriptors would be worked out as late as can be, while
  // the tensor cores wait.
  __device__ void advance(Slot<STAGES> next) {
    const int jump = (next.stage == 0 ? 1 - STAGES : 1) * int(sizeof(Stage) / 16);
    a.first.low += jump;
    b.first.low += jump;
  }

  template <typename SliceSums>
  __device__ void start(SliceSums& sums, int slice, bool accumulate) const {
    wgmma_fence();
    warpgroup_mma<STEP_PRODUCTS, OperandA, OperandB>(sums, a, b.from_row(slice * SLICE_ROWS),
                                                     accumulate);
    wgmma_commit();
  }
};

// A warp's place in the rings. It holds on to each stage until it has begun on the next. A tile's
// results can thus pass through its last stage, and leave while the next tile's products run.
struct Consumer {
  int warp;
  Slot<STAGES> slot;
  Slot<CHUNKS> chunk_slot;
  uint32_t held;           // the stage
  RemoteBarrier held_for;  // lane i releases it to peer i

  // The scales or decoding words of a tile's step, once the helpers have written them.
  __device__ const GroupWords* wait_for_words(uint32_t index) const {
    if (HAS_CHUNKS) shared().chunk_ring.wait_filled(chunk_slot);
    return shared().chunks[chunk_slot.stage].groups + index % CHUNK_STEPS * STEP_GROUPS;
  }

  // Once those are read. A chunk goes back to the helpers after its last step.
  __device__ void release_words(uint32_t index, int steps) {
    if (HAS_CHUNKS && (index % CHUNK_STEPS == CHUNK_STEPS - 1 || index + 1 == steps)) {
      shared().chunk_ring.release(chunk_slot);
      chunk_slot.advance();
    }
  }

  __device__ const Stage& stage() const { return shared().stages[slot.stage]; }
  __device__ void wait_for_stage() const { shared().stage_ring.wait_filled(slot); }

  // Once the products of the stage before are done: releases that, and holds this one instead.
  __device__ void move_on() {
    release_held();
    held = slot.stage;
    const uint32_t rank = PEERS > 1 ? lane_index() : split_index();
    held_for = lane_index() < PEERS ? shared().stage_ring.emptied[held].at(rank) : RemoteBarrier{};
    slot.advance();
  }

  __device__ void release_held() const {
    tma_store_wait<(SPARE_PANELS > 0)>();
    __syncwarp();
    if (held_for) held_for.arrive();
  }

  // For a consumer whose rows all lie past a group's end. It leaves the tensor cores to the other.
  __device__ void skip(int steps) {
#pragma unroll 1
    for (int index = 0; index < steps; ++index) {
      wait_for_words(index);
      release_words(index, steps);
      wait_for_stage();
      move_on();
    }
  }
};

// A step's products are queued while the last one's still run.
template <typename Sums>
__device__ void sum_directly(Sums& sums, Consumer& consumer, int steps) {
#pragma unroll 1
  for (int index = 0; index < steps; ++index) {
    const Products products(consumer.stage(), consumer.warp);
    consumer.wait_for_stage();
    products.start(sums, 0, index > 0);
    wgmma_wait<1>();
    consumer.move_on();
  }
  wgmma_wait<0>();
  pin_registers(sums);
}
