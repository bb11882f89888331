// The products of a chunk's queries and keys with its keys, by one warp.
#pragma once

#include "linear_attention/chunk.cuh"

struct Products {
  Triangle<Square> kk, qk;
  Square k_squares[TOKEN_SQUARES], q_squares[TOKEN_SQUARES];  // only their diagonals count
};

// Whether an entry's column is in the first half of an aligned run of `2 * half` tokens, and its
// row in the second. Each entry below the diagonal is so for exactly one power of two.
__device__ inline bool is_split_at(int half, int entry) {
  const int row = Square::row(entry), column = Square::column(entry);
  return (row & half) && (row ^ half) / half == column / half;
}

// Entry [i][i] of two squares on the diagonal, to lane i.
__device__ float diagonal_by_lane(const Square (&squares)[TOKEN_SQUARES]) {
  const int lane = lane_index(), holder = lane % 8 * 4 + lane % 8 / 2;
  float own = 0.0f;
#pragma unroll
  for (int eighth = 0; eighth < CHUNK / 8; ++eighth) {
    const float (&half)[4] = squares[eighth / 2].halves[eighth % 2];
    const float held = lane / 4 % 2 ? half[eighth % 2 * 2 + 1] : half[eighth % 2 * 2];
    const float entry = __shfl_sync(FULL_WARP, held, holder);
    if (lane / 8 == eighth) own = entry;
  }
  return own;
}

// Without decay, which the caller multiplies in.
__device__ Products plain_products(Chunk& chunk) {
  Products sums;
#pragma unroll
  for (int step = 0; step < KEY_SQUARES; ++step) {
    const RightOperand columns[] = {chunk.qk.right(KEYS, step), chunk.qk.right(KEYS + 1, step)};
#pragma unroll
    for (int down = 0; down < TOKEN_SQUARES; ++down) {
      const Operand q = chunk.qk.left(QUERIES + down, step),
                    k = DELTA ? chunk.qk.left(KEYS + down, step) : Operand{};
#pragma unroll
      for (int across = 0; across <= down; ++across) {
        sums.qk(down, across).add_product(q, columns[across]);
        if (DELTA) sums.kk(down, across).add_product(k, columns[across]);
      }
      if (NORMALIZES) sums.q_squares[down].add_product(q, chunk.qk.right(QUERIES + down, step));
    }
  }
  static_assert(DELTA || !NORMALIZES);
  sums.k_squares[0] = sums.kk(0, 0);
  sums.k_squares[1] = sums.kk(1, 1);
  return sums;
}

// The decay of 16 channels within runs of tokens, which double in length from one to a chunk.
//
// The decay between two tokens is the product of what lies before and after any point between them.
// Taking the middle of the shortest run that holds both, one product of scaled rows serves all
// pairs with runs of that length, and no factor is above one.
struct Runs {
  Square up_to[TOKEN_SQUARES];  // from the run's start, with this token's own
  Square after[TOKEN_SQUARES];  // from this token to the run's end
  Square whole[TOKEN_SQUARES];

  __device__ static bool is_later(int length, int down, int entry) {
    return (down * SIDE + Square::row(entry)) & length;
  }

  // Rows of q or k, decayed to the middle of the runs of twice this length.
  __device__ Operand to_middle(const Square& rows, int length, int down) const {
    const auto scaled = [&](int e) {
      return rows[e] * (is_later(length, down, e) ? up_to[down][e] : after[down][e]);
    };
    return Square::of(scaled).rounded();
  }

  __device__ void join(int length) {
    const Runs old = *this;
#pragma unroll
    for (int i = 0; i < TOKEN_SQUARES * Square::ENTRIES; ++i) {
      const int down = i / Square::ENTRIES, e = i % Square::ENTRIES;
      const float other = length == SIDE ? old.whole[down ^ 1][e]
                          : length == 8  ? old.whole[down][e ^ 2]
                                         : __shfl_xor_sync(FULL_WARP, whole[down][e], 4 * length);
      const bool later = is_later(length, down, e);
      up_to[down][e] *= later ? other : 1.0f;
      after[down][e] *= later ? 1.0f : other;
      whole[down][e] *= other;
    }
  }
};

// A lane's entries of g for 16 channels.
struct ChannelGates {
  static constexpr int PAIRS = TOKEN_SQUARES * Square::ENTRIES / 2;

  Vector<Decay, 2> pairs[PAIRS] = {};

  __device__ static int token(int pair) { return pair / 4 * SIDE + Square::row(pair % 4 * 2); }
  __device__ static int channel(int pair, int step) {
    return step * SIDE + Square::column(pair % 4 * 2);
  }

  __device__ ChannelGates(const Params& p, Place place, int step) {
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      if (token(i) >= place.tokens_left) continue;
      pairs[i] = load<2>(p.g.row(place.first_token + token(i), place.head) + channel(i, step));
    }
  }

  __device__ Runs single_tokens(const Params& p, Place place, int step) const {
    Runs runs;
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; ++i) {
      const float log = log_decays(p, pairs[i / 2], place.head, channel(i / 2, step))[i % 2];
      const int down = i / Square::ENTRIES, e = i % Square::ENTRIES;
      runs.whole[down][e] = token(i / 2) < place.tokens_left ? natural_exp(log) : 1.0f;
      runs.up_to[down][e] = runs.whole[down][e];
      runs.after[down][e] = 1.0f;
    }
    return runs;
  }
};

template <typename Predicate>
__device__ void add_product_where(Square& sums, const Operand& a, const Operand& b,
                                  Predicate is_wanted) {
  const Square more = Square(sums).add_product(a, b);
  sums = Square::of([&](int entry) { return is_wanted(entry) ? more[entry] : sums[entry]; });
}

// Adds 16 channels to the products, and leaves q and k in the chunk with their decay.
__device__ void add_decayed_channels(Products& sums, Chunk& chunk, Runs runs, int step) {
  Square q[TOKEN_SQUARES], k[TOKEN_SQUARES];
#pragma unroll
  for (int down = 0; down < TOKEN_SQUARES; ++down) {
    const Operand queries = chunk.qk.left(QUERIES + down, step),
                  keys = chunk.qk.left(KEYS + down, step);
    if (NORMALIZES) sums.q_squares[down].add_product(queries, queries);
    if (NORMALIZES) sums.k_squares[down].add_product(keys, keys);
    const auto is_diagonal = [](int e) { return Square::row(e) == Square::column(e); };
    add_product_where(sums.qk(down, down), queries, keys, is_diagonal);
    q[down] = widened(queries);
    k[down] = widened(keys);
  }
#pragma unroll
  for (int length = 1; length < SIDE; length *= 2) {
#pragma unroll
    for (int down = 0; down < TOKEN_SQUARES; ++down) {
      const auto is_due = [=](int entry) { return is_split_at(length, entry); };
      const Operand keys = runs.to_middle(k[down], length, down);
      add_product_where(sums.kk(down, down), keys, keys, is_due);
      add_product_where(sums.qk(down, down), runs.to_middle(q[down], length, down), keys, is_due);
    }
    runs.join(length);
  }
  const Operand earlier_keys = runs.to_middle(k[0], SIDE, 0);
  sums.kk(1, 0).add_product(runs.to_middle(k[1], SIDE, 1), earlier_keys);
  sums.qk(1, 0).add_product(runs.to_middle(q[1], SIDE, 1), earlier_keys);
  runs.join(SIDE);

  __syncwarp();
#pragma unroll
  for (int down = 0; down < TOKEN_SQUARES; ++down) {
    chunk.qk.put(QUERIES + down, step, (q[down] * runs.up_to[down]).rounded());
    chunk.qk.put(KEYS + down, step, (k[down] * runs.up_to[down]).rounded());
    chunk.qk.put(WRITING_KEYS + down, step, (k[down] * runs.after[down]).rounded());
  }
#pragma unroll
  for (int e = 0; e < Square::ENTRIES; ++e) {
    if (Square::row(e) == 0) chunk.decay[step * SIDE + Square::column(e)] = runs.whole[0][e];
  }
}

// With each channel's decay.
__device__ Products decayed_products(const Params& p, Chunk& chunk, Place place) {
  Products sums;
  ChannelGates gates(p, place, 0);
#pragma unroll 1
  for (int step = 0; step < KEY_SQUARES; ++step) {
    const Runs runs = gates.single_tokens(p, place, step);
    if (step + 1 < KEY_SQUARES) gates = ChannelGates(p, place, step + 1);
    add_decayed_channels(sums, chunk, runs, step);
  }
  return sums;
}
