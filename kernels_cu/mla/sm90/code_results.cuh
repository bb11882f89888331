// The sums of mla_fp8_sm90.cu, and their way to the places that results.cuh names.
#pragma once

#include "mla/sm90/key_peers.cuh"

constexpr int CHANNEL_TILES = WARP_CHANNELS / FRAGMENT;

// By the whole warp.
__device__ inline int following_warp() { return warp_index() - GROUP_WARPS; }

// A warp's channels of all rows. A thread has two neighbours of each 16, in two rows of each 8.
struct TransposedValues {
  static constexpr int OWN_ROWS = Accumulator<TILE>::ROW_ENTRIES;

  Accumulator<TILE> tiles[CHANNEL_TILES];

  __device__ static int row(int i) { return Accumulator<TILE>::column(i / 2 * 4 + i % 2); }

  __device__ void scale(const float* factors) {
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) {
      const float factor = factors[row(i)];
#pragma unroll
      for (int n = 0; n < 2 * CHANNEL_TILES; ++n) tiles[n / 2].in_row(n % 2, i) *= factor;
    }
  }

  // Puts one of the thread's rows among the warp's `channels`.
  template <typename Element>
  __device__ void put(Element* channels, int i, const float* factors) {
    const float factor = factors[row(i)];
#pragma unroll
    for (int tile = 0; tile < CHANNEL_TILES; ++tile) {
      Vector<float, 2> pair;
      pair[0] = tiles[tile].in_row(0, i) * factor, pair[1] = tiles[tile].in_row(1, i) * factor;
      store(channels + tile * FRAGMENT + lane_index() / ROW_LANES * 2, from_floats<Element>(pair));
    }
  }
};

// A pass through shared memory gives each lane whole vectors.
__device__ void write_output(const Output& output, const QueryTile& tile, TransposedValues& sums,
                             const float* factors) {
  constexpr int VECTOR = CHUNK_BYTES / sizeof(T), LANES = WARP_CHANNELS / VECTOR;
  auto& staged = shared_memory<Shared>().handover.staged[following_warp()];
  const int column = lane_index() % LANES * VECTOR;
#pragma unroll
  for (int first = 0; first < TILE; first += 8) {
    if (first_block_row() + first >= tile.num_rows) break;
#pragma unroll
    for (int i = 0; i < 2; ++i) sums.put(staged[sums.row(i)], first / 4 + i, factors);
    __syncwarp();
#pragma unroll
    for (int pass = 0; pass < 8; pass += WARP_SIZE / LANES) {
      const int inside = pass + lane_index() / LANES, row = first_block_row() + first + inside;
      T* channels = output.place(tile, 0, row).in(output.out) + following_warp() * WARP_CHANNELS;
      if (row < tile.num_rows) store(channels + column, load<VECTOR>(staged[inside] + column));
    }
    __syncwarp();
  }
}

// By both followers. `factors` and `masses` have an entry for each of the block's rows.
__device__ void write_results(const Params& params, const Piece& piece, TransposedValues& sums,
                              const float* factors, const Mass* masses) {
  const Output& output = params.problem.output;
  const int own = threadIdx.x - WARPGROUP_SIZE, rows = piece.tile.num_rows - first_block_row();
  const bool has_mass = own < min(rows, TILE);
  const int first_channel = following_warp() * WARP_CHANNELS;
  const auto write_part = [&](auto values_of, auto mass_of) {
#pragma unroll
    for (int i = 0; i < sums.OWN_ROWS; ++i) {
      if (sums.row(i) >= rows) break;
      sums.put(values_of(sums.row(i)) + first_channel, i, factors);
    }
    if (has_mass) store_word(mass_of(own), masses[own]);
  };
  if constexpr (KEY_PEERS > 1) {
    Part& part = shared_memory<Shared>().part;
    await_room_for_part();
    write_part([&](int row) { return part.values[row]; },
               [&](int row) { return &part.masses[row]; });
    join_parts(output, piece.tile);
  } else if (SPLITS_KEYS && piece.slot != NOT_SPLIT) {
    const Splits& splits = params.splits;
    write_part([&](int row) { return splits.values.row(piece.slot, 0, first_block_row() + row); },
               [&](int row) { return splits.masses.row(piece.slot, 0, first_block_row() + row); });
  } else {
    if (has_mass)
      output.write_mass(output.place(piece.tile, 0, first_block_row() + own), masses[own]);
    write_output(output, piece.tile, sums, factors);
  }
}
