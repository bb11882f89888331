// The Hopper GEMM's producer: one thread, which has TMA fill the stages.
// Peers load what they share once between them: each multicasts a slice of its rows.
#pragma once

#include "common/ptx/tma.cuh"
#include "linear/sm90/shared.cuh"

// H100, 128 tokens after a norm: 22.9 us with a ring's worth, 22.5 with none, 22.1 with these.
constexpr int PREFETCH_STEPS = 3;

// The index of a box's first element.
template <int AXES>
struct Corner {
  int at[AXES];
};

// x is mapped as [batch, token, column].
__device__ inline Corner<3> x_corner(const Tile& tile, int first_row, int line) {
  const int row = first_row + feature_peer() * (PART_TOKENS / PEERS);
  return {tile.batch, tile.first_token + row, line * LINE_DEPTH};
}

// Weights are [batch, feature, column], or if gated [batch, output / 8, gate or up, 8, column].
__device__ inline auto weight_corner(const Tile& tile, int step) {
  const int row = token_peer() * (TILE_FEATURES / PEERS);
  const int output = tile.first_output + row / OUTPUT_FEATURES;
  const int column = step * (WEIGHT_STEP_BYTES / sizeof(WeightFormat::Stored));
  if constexpr (GATED) {
    return Corner<5>{tile.weight_batch, output / 8, 0, 0, column};
  } else {
    return Corner<3>{tile.weight_batch, output, column};
  }
}

template <int SHARERS, int BYTES, int AXES>
__device__ void load_operand(uint8_t* rows, const TensorMap& map, const Corner<AXES>& corner,
                             Mbarrier& filled, Evict evict) {
  if constexpr (SHARERS > 1) {
    uint8_t* slice = rows + peer_index() * (BYTES / SHARERS);
    tma_multicast(slice, map, corner.at, filled, (1 << SHARERS) - 1, evict);
  } else {
    tma_load(rows, map, corner.at, filled, evict);
  }
}

struct Producer {
  const TensorMap& x;
  const TensorMap& weights;
  uint32_t x_rows;       // that land in a stage; the sums of any others are never stored
  bool streams_weights;  // none is read twice, so L2 need not keep any
  int early_steps;       // still to come, whose weights `load_early` asks for
  Slot<STAGES> slot;

  // Brings the weights of a tile's first steps as far as L2, while the prior kernel still runs.
  __device__ void prefetch(const Tile& tile) const {
    prefetch_tensor_map(x);
#pragma unroll 1
    for (int step = early_steps; step < min(tile.steps, PREFETCH_STEPS); ++step) {
      tma_prefetch(weights, weight_corner(tile, tile.first_step + step).at);
    }
  }

  // Also announces the bytes of x that the step will bring.
  __device__ void load_weights(const Tile& tile, int step, int stage, Mbarrier& filled) const {
    const uint32_t x_bytes = tile.parts() * x_rows * X_STEP_BYTES;
    filled.arrive_expecting(x_bytes + TILE_FEATURES * WEIGHT_STEP_BYTES);
    load_operand<TOKEN_PEERS, sizeof(Stage::weights)>(
        shared().stages[stage].weights.data, weights, weight_corner(tile, step), filled,
        streams_weights ? Evict::first : Evict::normal);
  }

  // A box for each line of each part that has any rows.
  __device__ void load_x(const Tile& tile, int step, Stage& stage, Mbarrier& filled) const {
#pragma unroll
    for (int box = 0; box < TOKEN_PARTS * STEP_LINES; ++box) {
      const int part = box / STEP_LINES, line = box % STEP_LINES, row = part * PART_TOKENS;
      if (part > 0 && part >= tile.parts()) break;
      load_operand<FEATURE_PEERS, PART_TOKENS * LINE_BYTES>(
          stage.x.data + (line * TILE_TOKENS + row) * LINE_BYTES, x,
          x_corner(tile, row, step * STEP_LINES + line), filled, Evict::normal);
    }
  }

  // Weights that no kernel writes need not wait for the prior one, and go straight into the ring.
  __device__ void load_early(const Tile& tile) const {
#pragma unroll 1
    for (int stage = 0; stage < early_steps; ++stage) {
      load_weights(tile, tile.first_step + stage, stage, shared().stage_ring.filled[stage]);
    }
  }

  __device__ void load(const Tile& tile) {
#pragma unroll 1
    for (int step = tile.first_step; step < tile.first_step + tile.steps; ++step) {
      Stage& stage = shared().stages[slot.stage];
      Mbarrier& filled = shared().stage_ring.acquire(slot);
      if (!GROUPED && early_steps > 0) {
        --early_steps;
      } else {
        load_weights(tile, step, slot.stage, filled);
      }
      if (!GATHERS) load_x(tile, step, stage, filled);
      slot.advance();
    }
  }

  // Peers release stages to this block, which therefore must not end before they are done.
  __device__ void outlast_peers() {
    for (int stage = 0; PEERS > 1 && stage < STAGES; ++stage) {
      shared().stage_ring.acquire(slot);
      slot.advance();
    }
  }
};
