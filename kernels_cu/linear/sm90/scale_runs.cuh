// A helper's part of a chunk, where the scales of adjacent features adjoin, as those of a prepared
// weight do. They stay as they were read until their buffer is free, so the helper need not wait
// for memory in between.
//
// Constants: SCALES_ADJOIN.
#pragma once

#include "linear/sm90/group_word.cuh"
#include "linear/sm90/shared.cuh"

class ScaleRuns {
  static constexpr int RUN = 8, RUNS = TILE_FEATURES / RUN, TURN_RUNS = HELPERS / CHUNK_GROUPS;
  static constexpr int TURNS = ceil_div(RUNS, TURN_RUNS);

  int group, first_run;
  Vector<WeightFormat::Scale, RUN> scales[TURNS];
  Vector<WeightFormat::Zero, RUN> zeros[TURNS] = {};

 public:
  __device__ explicit ScaleRuns(int helper)
      : group(helper % CHUNK_GROUPS), first_run(helper / CHUNK_GROUPS) {}

  // For the chunk that begins so many steps into the tile.
  __device__ void read(const Problem& problem, const Tile& tile, int index) {
    const int k = group_start(problem, tile.first_step + index, group);
#pragma unroll
    for (int i = 0; i < TURNS; ++i) {
      const int run = first_run + i * TURN_RUNS;
      if (run >= RUNS) break;
      const int feature = tile.feature(problem, run * RUN) & -RUN;
      scales[i] = load<RUN>(problem.weight.scale_address(tile.weight_batch, feature, k));
      if (WeightFormat::HAS_ZEROS)
        zeros[i] = load<RUN>(problem.weight.zero_address(tile.weight_batch, feature, k));
    }
  }

  __device__ void write(Chunk& chunk) const {
#pragma unroll
    for (int i = 0; i < TURNS; ++i) {
      const int run = first_run + i * TURN_RUNS;
      if (run >= RUNS) break;
      Vector<uint32_t, RUN> words;
#pragma unroll
      for (int j = 0; j < RUN; ++j)
        words[j] = GroupWord::of(to_float(scales[i][j]), zeros[i][j]).bits;
      store(chunk.groups[group].rows + run * RUN, words);
    }
  }
};
