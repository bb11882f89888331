// A warp's part in the portable kernel's two products, q k^T and weights v. Each fragment of keys
// or values is read, and widened, once for all of the warp's slabs of rows.
#pragma once

#include "attention/code_scores.cuh"
#include "common/ptx/sync.cuh"

using Scores = Accumulator<WARP_KEYS>;
using Values = Accumulator<WARP_COLUMNS + 8 * V_BY_CHANNEL>;  // there, the weights' sums come last

// The fragments of a chunk of 16 keys or values, as right sides.
template <typename As, bool TRANSPOSED, typename Part, typename Groups>
__device__ auto read_chunk(const Part& part, const Groups& groups, int key, int column) {
  auto chunk = part.template right<As, TRANSPOSED>(key, column);
  if constexpr (IS_NVFP4)
    groups.template scale<TRANSPOSED>(chunk, part.first_row + key, part.first_column + column);
  return chunk;
}

// Over the warp's share of ALL_COLUMNS.
template <int ALL_COLUMNS, typename Queries, typename Keys, typename Groups>
__device__ void multiply_keys(Scores (&scores)[SLABS], Queries& queries, Keys& keys,
                              const Groups& groups, WarpPlace warp) {
  constexpr int COLUMNS = ALL_COLUMNS / SCORE_WARPS, PRODUCTS = PACKING<Cached> * SLABS;
  static_assert(COLUMNS % COLUMN_STEP == 0);
  const uint32_t first_column = warp.value_warp % SCORE_WARPS * COLUMNS;
  const auto own_queries = part_of<COLUMNS>(queries, warp.row, first_column);
  const auto own_keys = part_of<COLUMNS>(keys, warp.key, first_column);
#pragma unroll
  for (int column = 0; column < COLUMNS; column += COLUMN_STEP) {
    Fragment q[PRODUCTS];
#pragma unroll
    for (int i = 0; i < PRODUCTS; ++i) {
      q[i] = own_queries.left(i % SLABS * FRAGMENT, column + i / SLABS * FRAGMENT);
    }
#pragma unroll
    for (int key = 0; key < WARP_KEYS; key += FRAGMENT) {
      const auto k = read_chunk<Key, false>(own_keys, groups, key, column);
#pragma unroll
      for (int i = 0; i < PRODUCTS; ++i) {
        mma<Key>(scores[i % SLABS].part(key / FRAGMENT), q[i], k[i / SLABS]);
      }
    }
  }
}

// `multiply_keys` for one slab and keys that are stored unrotated, of which the warp's first is
// `first_key`.
__device__ void multiply_turned_keys(Scores& scores, Inputs& inputs, int stage, WarpPlace warp,
                                     int first_key) {
#pragma unroll 1
  for (int index = 0; index < PAIRS / FRAGMENT; ++index) {
    const int columns[2] = {Rotation::fragment_column(index, 0),
                            Rotation::fragment_column(index, 1)};
    Fragment q[2], k[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) q[i] = read_fragment<Key>(inputs.q, warp.row, columns[i]);
#pragma unroll
    for (int key = 0; key < WARP_KEYS; key += FRAGMENT) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        k[i] = read_fragment<Key>(inputs.stages[stage].k, warp.key + key, columns[i]);
      inputs.rotation.turn_keys<Key>(k, index, first_key + key);
#pragma unroll
      for (int i = 0; i < 2; ++i) mma<Key>(scores.part(key / FRAGMENT), q[i], k[i]);
    }
  }
  constexpr float RESTORE = 1 / (ROTATED_SCALE * ROTATED_SCALE);
  scores.scale_rows({RESTORE, RESTORE});
}

// Adds up the scores of the warps that share rows and keys, in the same order in each of them.
template <typename Partial>
__device__ void add_partial_scores(Scores (&scores)[SLABS], Partial& partial, WarpPlace warp) {
  constexpr int TEAMS = QUERY_WARPS * KEY_WARPS, BLOCKS = WARP_KEYS / 8;
  const uint32_t team = warp.warp % TEAMS;
  const auto own = [&](int i) { return &scores[i / BLOCKS][i % BLOCKS * 4]; };
  const auto left_by = [&](uint32_t neighbour, int i) {
    return partial[(warp.value_warp ^ neighbour) * TEAMS + team][i][lane_index()].elements;
  };
#pragma unroll
  for (int i = 0; i < SLABS * BLOCKS; ++i) {
    store_word(left_by(0, i), float4{own(i)[0], own(i)[1], own(i)[2], own(i)[3]});
  }
  barrier_sync(1 + team, SCORE_WARPS * WARP_SIZE);
#pragma unroll
  for (int i = 0; i < SLABS * BLOCKS; ++i) {
    Vector<float, 4> parts[SCORE_WARPS];
#pragma unroll
    for (int n = 1; n < SCORE_WARPS; ++n) parts[n] = load<4>(left_by(n, i));
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      own(i)[e] += parts[1][e];
      if constexpr (SCORE_WARPS == 4) own(i)[e] += parts[2][e] + parts[3][e];
    }
  }
}

// q k^T, whichever way the keys are stored.
struct Scorer {
  PerRow bases[SLABS] = {};  // from which each score starts

  // Of the warp's keys in a stage, of which the first is `first_key`.
  __device__ __forceinline__ void multiply(Scores (&scores)[SLABS], Inputs& inputs, int stage,
                                           WarpPlace warp, int first_key) const {
    auto& [k, v] = inputs.stages[stage];
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      scores[slab] = Scores::of([&](int e) { return bases[slab][e / 2 % 2]; });
      if constexpr (HAS_ROPE)
        multiply_turned_keys(scores[slab], inputs, stage, warp.of_slab(slab), first_key);
      if constexpr (MULTIPLIES_FP8)
        multiply_codes(scores[slab], inputs.q_codes, k, warp.of_slab(slab));
    }
    if constexpr (!HAS_ROPE && !MULTIPLIES_FP8)
      multiply_keys<KEY_COLUMNS>(scores, inputs.q, k, inputs.k_groups[stage], warp);
    if constexpr (HAS_LATENT)
      multiply_keys<VALUE_COLUMNS>(scores, inputs.latent_q, v, inputs.v_groups[stage], warp);
    if constexpr (SCORE_WARPS > 1) add_partial_scores(scores, inputs.partial_scores, warp);
#pragma unroll
    for (int slab = 0; SCALES_EACH_KEY && slab < SLABS; ++slab) {
      scale_keys(scores[slab], inputs.k_scales[stage] + warp.key);
    }
  }
};

__device__ __forceinline__ void add_weighted_values(Values (&values)[SLABS],
                                                    const Scores (&weights)[SLABS], Inputs& inputs,
                                                    int stage, WarpPlace warp) {
  const auto own_values = part_of<WARP_COLUMNS>(inputs.stages[stage].v, warp.key, warp.column);
#pragma unroll
  for (int key = 0; key < WARP_KEYS; key += FRAGMENT) {
    Fragment packed[SLABS];
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      packed[slab] = weights[slab].rounded<Weight>(key / FRAGMENT);
    }
#pragma unroll
    for (int column = 0; column < WARP_COLUMNS; column += COLUMN_STEP) {
      const auto v = read_chunk<Weight, true>(own_values, inputs.v_groups[stage], key, column);
#pragma unroll
      for (int i = 0; i < PACKING<Cached> * SLABS; ++i) {
        const int slab = i % SLABS, index = i / SLABS;
        mma<Weight>(values[slab].part(column / FRAGMENT + index), packed[slab], v[index]);
      }
    }
#pragma unroll
    for (int slab = 0; V_BY_CHANNEL && slab < SLABS; ++slab) {
      constexpr uint32_t ONES = codes::powers_of_two<Weight>(0);
      mma<Weight>(values[slab].part<8>(WARP_COLUMNS / 8), packed[slab], ONES, ONES);
    }
  }
}
