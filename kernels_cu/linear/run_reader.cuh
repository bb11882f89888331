// How a warp of the portable GEMM reads its operands from shared memory, as pairs of T.
//
// The depth is taken in runs of 32, two mmas' worth. Of each row, a lane holds four pairs. Which
// eight elements of the run those are does not matter as long as both operands agree, so the
// weight's format picks the order that it can be decoded in fastest. Where a group may end in the
// middle of a run, each mma must have one half of it.
#pragma once

#include "linear/group_table.cuh"
#include "linear/lossless.cuh"
#include "linear/tile_copy.cuh"
#include "linear/wint2.cuh"

constexpr int RUN = 32;
constexpr int RUN_PAIRS = 4;
using Pairs = uint32_t[RUN_PAIRS];

enum class Order {
  mma,       // pair p of member m is elements 8p + 2m and 8p + 2m + 1
  adjacent,  // 8m + 2p and 8m + 2p + 1
  nibbles,   // 8m + p and 8m + p + 4
};

template <typename Format>
constexpr bool HALVES_RUNS = SCALES_SUMS<Format> && Format::GROUP % RUN != 0;
constexpr bool NEEDS_MMA_ORDER = WeightFormat::BITS > 8 || WEIGHT_IS_PREPARED ||
                                 HALVES_RUNS<WeightFormat> || HALVES_RUNS<XFormat>;
constexpr Order ORDER = NEEDS_MMA_ORDER           ? Order::mma
                        : WeightFormat::BITS == 4 ? Order::nibbles
                                                  : Order::adjacent;

template <typename Format>
constexpr int STEP_BYTES = STEP_DEPTH * Format::BITS / 8;

using WeightTile = CodeTile<BLOCK_FEATURES, STEP_BYTES<WeightFormat>>;
using XTile = CodeTile<X_ROWS, STEP_BYTES<XFormat>>;

struct StepTiles {
  WeightTile weights;
  XTile xs;
};

struct StepGroups {
  GroupTable<WeightFormat, BLOCK_FEATURES> weights;
  GroupTable<XFormat, BLOCK_TOKENS> xs;
};

// Reads a warp's rows of one operand. `rows` counts from its first in eights, and k from the start
// of its slice. If only one row is held, it stands for all.
template <typename Format, int ROWS, int HELD_ROWS = ROWS>
struct RunReader {
  using Codes = CodeTile<HELD_ROWS, STEP_BYTES<Format>>;
  static constexpr int BITS = Format::BITS;

  const Codes& codes;
  const GroupTable<Format, ROWS>& table;
  uint32_t first_row;
  Place place;

  __device__ uint32_t slice_k() const { return place.slice * WARP_DEPTH; }

  // Lanes differ in `lane_row` and `lane_k` alone, so the rest folds into the instruction.
  __device__ const uint8_t* address(int rows, int k, uint32_t lane_row, uint32_t lane_k) const {
    const uint32_t row = HELD_ROWS == 1 ? 0 : first_row + lane_row;
    const uint32_t offset = Codes::swizzled(row, (slice_k() + lane_k) * BITS / 8);
    return codes.data + (offset ^ k * BITS / 8) + rows * STEP_BYTES<Format>;
  }

  __device__ uint32_t term(int rows, int k, uint32_t lane_k = 0) const {
    return table.term(table.index(first_row + place.group, slice_k() + lane_k),
                      table.index(rows, k));
  }

  // The eight codes that are stored in this member's quarter of a run.
  __device__ auto quarter(int rows, int k) const {
    return load<BITS>(address(rows, k, place.group, 8 * place.member));
  }

  __device__ void read_adjacent(Pairs& pairs, int rows, int k) const {
    constexpr int WORD_PAIRS = 16 / BITS;
    const auto words = quarter(rows, k);
#pragma unroll
    for (int p = 0; p < RUN_PAIRS; ++p) {
      uint32_t word = words.pairs[p / WORD_PAIRS];
      if constexpr (BITS == 2) word = words.words[0];
      pairs[p] = decode_adjacent<Format>(word, p % WORD_PAIRS, term(rows, k, 8 * place.member));
    }
  }

  __device__ void read_wint2(Pairs& pairs, int rows, int k) const {
    const Line line = tile_lines()[first_row + place.group + rows];
    const auto bytes = quarter(rows, k);
    line.decode(pairs, bytes[0]);
    line.decode(pairs + 2, bytes[1]);
  }

  __device__ void read_nibbles(Pairs& pairs, int rows, int k) const {
    if constexpr (BITS == 4) {
      const uint32_t word = quarter(rows, k).pairs[0];
#pragma unroll
      for (int p = 0; p < RUN_PAIRS; ++p) {
        const uint32_t pair_term =
            ORDER == Order::mma ? term(rows, k + 8 * p) : term(rows, k, 8 * place.member);
        pairs[p] = decode_nibbles_quickly<Format>(word, p, pair_term);
      }
    } else {
      Pairs adjacent;
      read_adjacent(adjacent, rows, k);
#pragma unroll
      for (int p = 0; p < RUN_PAIRS; ++p) {
        pairs[p] = __byte_perm(adjacent[p / 2], adjacent[p / 2 + 2], p % 2 ? 0x7632 : 0x5410);
      }
    }
  }

  __device__ void read_in_mma_order(Pairs& pairs, int rows, int k) const {
    if constexpr (!Format::IS_QUANTIZED) {
      ldmatrix(pairs, address(rows, k, place.lane % 8, place.lane / 8 * 8));
    } else {
#pragma unroll
      for (int p = 0; p < RUN_PAIRS; ++p) {
        const uint8_t* two = address(rows, k + 8 * p, place.group, 2 * place.member);
        const uint32_t word = load<ceil_div(BITS, 4)>(two).words[0] >> 2 * place.member * BITS % 8;
        pairs[p] = decode_adjacent<Format>(word, 0, term(rows, k + 8 * p));
      }
    }
  }
};

// A lossless weight's runs are decoded in twos where registers allow, for fewer looks at escapes.
constexpr int DECODED_RUNS = WARP_TOKENS <= 32 ? 2 : 1;

// What a thread keeps from step to step, if the weight is lossless.
struct Decoders {
  const EscapeList& escapes;
  uint32_t step_k;
  StripDecoder strips[FEATURE_MMAS];
  Fragment operands[FEATURE_MMAS][2 * DECODED_RUNS];

  template <typename AnyTile>
  __device__ void read_headers(const Problem& problem, const AnyTile& tile) {
    const int batch = tile.weight_batch();
#pragma unroll
    for (int i = 0; i < 2 * FEATURE_MMAS; ++i) {
      const int feature = weight_row(problem, tile, Place().feature_of(i / 2, i % 2 * 2));
      strips[i / 2].rows[i % 2] = lossless::RowDecoder::from(header_of(problem, batch, feature));
    }
  }
};

struct WeightReader : RunReader<WeightFormat, BLOCK_FEATURES> {
  Decoders& decoders;

  __device__ void read_lossless(Fragment (&operands)[2], int rows, int k) const {
    const auto locate = [&](int lower, uint32_t byte) {
      const uint32_t in_panel = Codes::swizzled(first_row + place.group, byte % Codes::WIDTH);
      const uint32_t panel = byte / Codes::WIDTH * Codes::PANEL_BYTES;
      return codes.data + panel + in_panel + (rows + 8 * lower) * Codes::WIDTH;
    };
    StripDecoder& strip = decoders.strips[rows / MMA_FEATURES];
    auto& decoded = decoders.operands[rows / MMA_FEATURES];
    const int run = k / RUN % DECODED_RUNS;
    if (run == 0) strip.read(decoded, decoders.escapes, locate, decoders.step_k, slice_k() + k);
    operands[0] = decoded[2 * run], operands[1] = decoded[2 * run + 1];
  }
};

using XReader = RunReader<XFormat, BLOCK_TOKENS, X_ROWS>;

// The A operands of a run's two mmas, for 16 features.
template <typename Reader>
__device__ void read_weights(Fragment (&operands)[2], const Reader& reader, int rows, int k) {
  if constexpr (Reader::BITS == 16) {
    const uint32_t lane = reader.place.lane;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ldmatrix(operands[half].elements,
               reader.address(rows, k + 16 * half, lane % 16, lane / 16 * 8));
    }
  } else if constexpr (WeightFormat::IS_LOSSLESS) {
    reader.read_lossless(operands, rows, k);
  } else {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      Pairs pairs;
      if constexpr (ORDER == Order::mma && !WEIGHT_IS_PREPARED) {
        reader.read_in_mma_order(pairs, rows + 8 * lower, k);
      } else if constexpr (Reader::BITS == 4) {
        reader.read_nibbles(pairs, rows + 8 * lower, k);
      } else if constexpr (WEIGHT_IS_WINT2) {
        reader.read_wint2(pairs, rows + 8 * lower, k);
      } else {
        reader.read_adjacent(pairs, rows + 8 * lower, k);
      }
#pragma unroll
      for (int p = 0; p < RUN_PAIRS; ++p) operands[p / 2][p % 2 * 2 + lower] = pairs[p];
    }
  }
}

// Past the depth, tiles hold code 0. That adds nothing unless both operands have zero points.
__device__ inline void clear_past_depth(Pairs& pairs, int member, int depth_left) {
#pragma unroll
  for (int p = 0; XFormat::HAS_ZEROS && WeightFormat::HAS_ZEROS && p < RUN_PAIRS; ++p) {
    const int low = ORDER == Order::mma        ? 8 * p + 2 * member
                    : ORDER == Order::adjacent ? 8 * member + 2 * p
                                               : 8 * member + p;
    const int high = low + (ORDER == Order::nibbles ? 4 : 1);
    pairs[p] &= (low < depth_left ? 0x0000FFFF : 0) | (high < depth_left ? 0xFFFF0000 : 0);
  }
}

// The B operands of a run's two mmas, for 8 tokens.
template <typename Reader>
__device__ void read_x(Pairs& pairs, const Reader& reader, int rows, int k) {
  if constexpr (ORDER == Order::mma) reader.read_in_mma_order(pairs, rows, k);
  if constexpr (ORDER == Order::adjacent) reader.read_adjacent(pairs, rows, k);
  if constexpr (ORDER == Order::nibbles) reader.read_nibbles(pairs, rows, k);
}
