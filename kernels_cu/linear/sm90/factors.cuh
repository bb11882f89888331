// The Hopper GEMM's helpers: warps that put scales and biases in shared memory, ready to use.
// Consumers thus never wait for global memory, nor hold addresses in their scarce registers.
//
// Each helper reads all its values before it waits for their buffer, so its reads overlap.
#pragma once

#include "common/ptx/tma.cuh"
#include "linear/lossless.cuh"
#include "linear/sm90/gather.cuh"
#include "linear/sm90/scale_runs.cuh"

// A thread's share of ROWS rows: every STRIDE-th from `first` on.
template <typename Value, int ROWS, int STRIDE>
struct Share {
  static constexpr int COUNT = ceil_div(ROWS, STRIDE);
  int first;
  Value values[COUNT];

  template <typename ValueOfRow>
  __device__ void read(ValueOfRow value_of_row) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) values[i] = value_of_row(first + i * STRIDE);
  }

  __device__ void write(Value* rows) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (i < ROWS / STRIDE || first + i * STRIDE < ROWS) rows[first + i * STRIDE] = values[i];
    }
  }
};

constexpr int CHUNK_ROW_STRIDE = HELPERS / CHUNK_GROUPS;
using ChunkShare = Share<uint32_t, CHUNK_ROWS, CHUNK_ROW_STRIDE>;

// Steps a pointer from row to row: every instruction here delays the consumers' additions.
__device__ inline void read_x_scales(ChunkShare& share, const Problem& problem, const Tile& tile,
                                     int k) {
  if constexpr (GATHERS) {
    return share.read([&](int row) {
      return __float_as_uint(problem.x.group_scale(0, tile.token(problem, row), k));
    });
  }
  const int rows = tile.tokens(problem);
  const auto* address = problem.x.scale_address(tile.batch, tile.first_token + share.first, k);
  share.read([&](int row) {
    const float scale = row < rows ? to_float(load<1>(address)[0]) : 0.0f;
    address += CHUNK_ROW_STRIDE * problem.x.scales.strides[1];
    return __float_as_uint(scale);
  });
}

// Whether TMA can bring each group's scales of the tile's tokens, as one stretch. On an
// H100 that makes a step of FP8 1.5% shorter.
__device__ inline bool has_runs_of_x_scales(const Problem& problem, const Tile& tile) {
  if (GATHERS || XFormat::GROUP == 0 || !is_same<XFormat::Scale, float>) return false;
  const auto& strides = problem.x.scales.strides;
  const auto first = uint64_t(problem.x.scale_address(tile.batch, tile.first_token, 0));
  const bool is_aligned = (first | strides[2] * sizeof(float)) % 16 == 0;
  return strides[1] == 1 && is_aligned && tile.tokens(problem) >= TILE_TOKENS;
}

struct FactorShares {
  Share<float, TILE_TOKENS, HELPERS> tokens;
  Share<FeatureFactors, TILE_FEATURES, HELPERS> features;

  __device__ void read(const Problem& problem, const Tile& tile) {
    const auto factors_of = [&](int row) {
      return feature_factors(problem, tile.weight_batch, tile.feature(problem, row));
    };
    const float common_scale = FEATURES_DIFFER ? 1.0f : factors_of(0).scale;
    tokens.read([&](int row) {
      const float factor = token_factor(problem, tile.batch, tile.token(problem, row));
      return factor * SHORTFALL<WeightFormat> * common_scale;
    });
    if (FEATURES_DIFFER) features.read(factors_of);
  }

  __device__ void write(TileFactors& factors) const {
    tokens.write(factors.tokens);
    if (FEATURES_DIFFER) features.write(factors.features);
  }
};

// Helpers that gather must not wait for a read, or the stages run dry. Floats need no conversion.
template <typename Format>
constexpr bool HAS_FLOAT_GROUPS = Format::GROUP > 0 && sizeof(typename Format::Scale) == 4;
constexpr bool COPIES_SCALES =
    GATHERS && (HAS_FLOAT_GROUPS<XFormat>) && (HAS_FLOAT_GROUPS<WeightFormat>);

struct Helper {
  const Problem& problem;
  int thread;
  Slot<CHUNKS> chunk_slot;
  Slot<1> factor_slot;
  Slot<STAGES> stage_slot;

  // Factors are written last: their buffer is free only once the tile before has been finished.
  // Helpers that gather read them first, beside the sources of the rows.
  __device__ void load(const Tile& tile) {
    // Changes nothing, but keeps ptxas from working out every row's place once and spilling them.
    if (GROUPED) thread = __shfl_sync(FULL_WARP, thread, lane_index());
    const GatheredRows rows(problem, tile, thread);
    ScaleRuns runs(thread);
    FactorShares factors = {{thread}, {thread}};
    if (SCALES_ADJOIN) runs.read(problem, tile, 0);
    if (HAS_FACTORS && GATHERS) factors.read(problem, tile);
    const bool has_runs = has_runs_of_x_scales(problem, tile);
    constexpr int STRIDE = GATHERS ? 1 : CHUNK_STEPS;
#pragma unroll 1
    for (int index = 0; (HAS_CHUNKS || GATHERS) && index < tile.steps; index += STRIDE) {
      if (GATHERS) gather(rows, tile.first_step + index);
      if (!HAS_CHUNKS || index % CHUNK_STEPS != 0) continue;
      if constexpr (SCALES_ADJOIN) {
        pass_on(runs, tile, index);
      } else if constexpr (COPIES_SCALES) {
        copy_chunk(rows, tile, tile.first_step + index);
      } else {
        load_chunk(tile, tile.first_step + index, has_runs);
      }
      chunk_slot.advance();
    }
    if (HAS_FACTORS && !GATHERS) factors.read(problem, tile);
    if (HAS_FACTORS) pass_on(factors);
  }

  // The next chunk's are then on their way while the helper gathers, or waits for a buffer.
  __device__ void pass_on(ScaleRuns& runs, const Tile& tile, int index) {
    Mbarrier& filled = shared().chunk_ring.acquire(chunk_slot);
    runs.write(shared().chunks[chunk_slot.stage]);
    filled.arrive();
    if (index + CHUNK_STEPS < tile.steps) runs.read(problem, tile, index + CHUNK_STEPS);
  }

  __device__ void pass_on(const FactorShares& factors) {
    Mbarrier& filled = shared().factor_ring.acquire(factor_slot);
    factors.write(shared().factors);
    filled.arrive();
    factor_slot.advance();
  }

  __device__ void gather(const GatheredRows& rows, int step) {
    Mbarrier& filled = shared().stage_ring.acquire(stage_slot);
    rows.copy(shared().stages[stage_slot.stage], problem, step);
    filled.arrive_after_cp_async();
    stage_slot.advance();
  }

  __device__ void copy_chunk(const GatheredRows& rows, const Tile& tile, int first_step) {
    const int group = thread % CHUNK_GROUPS, part = thread / CHUNK_GROUPS;
    const int k = group_start(problem, first_step, group);
    Mbarrier& filled = shared().chunk_ring.acquire(chunk_slot);
    GroupWords& words = shared().chunks[chunk_slot.stage].groups[group];
    rows.copy_scales(words, problem, k);
    if (part < WEIGHT_SCALES) {
      const int feature = tile.feature(problem, part * (GATED ? 8 : SCALE_ROWS));
      cp_async<4>(words.weight_scales + part,
                  problem.weight.scale_address(tile.weight_batch, feature, k));
    }
    filled.arrive_after_cp_async();
  }

  __device__ void load_chunk(const Tile& tile, int first_step, bool has_runs) {
    const int group = thread % CHUNK_GROUPS, part = thread / CHUNK_GROUPS % WEIGHT_SCALES;
    const int k = group_start(problem, first_step, group);
    ChunkShare share = {thread / CHUNK_GROUPS};
    float weight_scale;
    if constexpr (METHOD == Method::promoted) {
      const int feature = tile.feature(problem, part * (GATED ? 8 : SCALE_ROWS));
      if (share.first == part)
        weight_scale = problem.weight.group_scale(tile.weight_batch, feature, k);
      if (XFormat::GROUP > 0 && !has_runs) read_x_scales(share, problem, tile, k);
    } else if constexpr (WeightFormat::IS_LOSSLESS) {
      share.read([&](int row) {
        const int* header = header_of(problem, tile.weight_batch, tile.feature(problem, row));
        return load_word<uint32_t>(header + group % (sizeof(lossless::RowDecoder) / sizeof(int)));
      });
    } else {
      share.read([&](int row) {
        const int feature = tile.feature(problem, row);
        const float scale = problem.weight.group_scale(tile.weight_batch, feature, k);
        return GroupWord::of(scale, problem.weight.zero(tile.weight_batch, feature, k)).bits;
      });
    }

    Mbarrier& filled = shared().chunk_ring.acquire(chunk_slot);
    GroupWords& words = shared().chunks[chunk_slot.stage].groups[group];
    if (!has_runs) share.write(words.rows);
    if (METHOD == Method::promoted && share.first == part) words.weight_scales[part] = weight_scale;
    if (has_runs && share.first == 0) {
      filled.arrive_expecting(sizeof(words.rows));
      tma_load(words.rows, problem.x.scale_address(tile.batch, tile.first_token, k),
               sizeof(words.rows), filled);
    } else {
      filled.arrive();
    }
  }
};
