// The products of a chunk's queries and keys with its keys, by one warp.
#pragma once

#include "linear_attention/chunk.cuh"

struct Products {
  Triangle<Square> kk, qk;
};

// Whether an entry's column is in the first half of an aligned run of `2 * half` tokens, and its
// row in the second. Each entry below the diagonal is so for exactly one power of two.
__device__ inline bool is_split_at(int half, int entry) {
  const int row = Square::row(entry), column = Square::column(entry);
  return (row & half) && (row ^ half) / half == column / half;
}

// Entry [i][i] of two squares on the diagonal, to lane i.
__device__ float diagonal_by_lane(const Square& first, const Square& second) {
  const int lane = lane_index(), holder = lane % 8 * 4 + lane % 8 / 2;
  float own = 0.0f;
#pragma unroll
  for (int eighth = 0; eighth < CHUNK / 8; ++eighth) {
    const float (&half)[4] = (eighth < 2 ? first : second).halves[eighth % 2];
    const float held = lane / 4 % 2 ? half[eighth % 2 * 2 + 1] : half[eighth % 2 * 2];
    const float entry = __shfl_sync(FULL_WARP, held, holder);
    if (lane / 8 == eighth) own = entry;
  }
  return own;
}

// The sum of squares of the lane's token, among the KEYS or the QUERIES.
__device__ float sum_of_squares(Chunk& chunk, int matrix) {
  Square sums[TOKEN_SQUARES];
#pragma unroll
  for (int i = 0; i < KEY_SQUARES * TOKEN_SQUARES; ++i) {
    const int down = i % TOKEN_SQUARES, step = i / TOKEN_SQUARES;
    sums[down].add_product(chunk.qk.left(matrix + down, step), chunk.qk.right(matrix + down, step));
  }
  return diagonal_by_lane(sums[0], sums[1]);
}

// Without decay, which the caller multiplies in.
__device__ Products plain_products(Chunk& chunk) {
  Products sums;
#pragma unroll
  for (int step = 0; step < KEY_SQUARES; ++step) {
    const RightOperand columns[] = {chunk.qk.right(KEYS, step), chunk.qk.right(KEYS + 1, step)};
#pragma unroll
    for (int down = 0; down < TOKEN_SQUARES; ++down) {
      const Operand q = chunk.qk.left(QUERIES + down, step);
      const Operand k = DELTA ? chunk.qk.left(KEYS + down, step) : Operand{};
#pragma unroll
      for (int across = 0; across <= down; ++across) {
        sums.qk(down, across).add_product(q, columns[across]);
        if (DELTA) sums.kk(down, across).add_product(k, columns[across]);
      }
    }
  }
  return sums;
}

// The decay of 16 tokens and 16 channels within runs of tokens, which double in length.
//
// The decay between two tokens is the product of what lies before and after any point between them.
// Taking the middle of the shortest run that holds both, one product of scaled rows serves all
// pairs with runs of that length, and no factor is above one.
struct Runs {
  Square up_to;  // from the run's start, with this token's own
  Square after;  // from this token to the run's end
  Square whole;

  // The decay between each token and the middle of its run of twice this length.
  __device__ Square to_middle(int length) const {
    return Square::of([&](int e) { return Square::row(e) & length ? up_to[e] : after[e]; });
  }

  __device__ void join(int length) {
    const Square other = Square::of([&](int e) {
      return length == 8 ? whole[e ^ 2] : __shfl_xor_sync(FULL_WARP, whole[e], 4 * length);
    });
#pragma unroll
    for (int e = 0; e < Square::ENTRIES; ++e) {
      if (Square::row(e) & length) up_to[e] *= other[e];
      if (!(Square::row(e) & length)) after[e] *= other[e];
    }
    whole = whole * other;
  }
};

// A lane's entries of g for a square of tokens and channels.
struct ChannelGates {
  Vector<Decay, 2> pairs[Square::ENTRIES / 2] = {};

  __device__ ChannelGates(const Params& p, Place place, int down, int step) {
#pragma unroll
    for (int e = 0; e < Square::ENTRIES; e += 2) {
      const int token = down * SIDE + Square::row(e), channel = step * SIDE + Square::column(e);
      const Decay* row = p.g.row(place.first_token + token, place.head);
      if (token < place.tokens_left && step < KEY_SQUARES) pairs[e / 2] = load<2>(row + channel);
    }
  }

  __device__ Square decays(const Params& p, Place place, int down, int step) const {
    return Square::of([&](int e) {
      const int channel = step * SIDE + Square::column(e & ~1);
      const float decay = natural_exp(log_decays(p, pairs[e / 2], place.head, channel)[e % 2]);
      return down * SIDE + Square::row(e) < place.tokens_left ? decay : 1.0f;
    });
  }
};

template <typename Predicate>
__device__ void add_product_where(Square& sums, const Operand& a, const Operand& b,
                                  Predicate is_wanted) {
  const Square more = Square(sums).add_product(a, b);
  sums = Square::of([&](int entry) { return is_wanted(entry) ? more[entry] : sums[entry]; });
}

// A square of q and of k, with the decay from its first token on, or up to its last.
struct Decayed {
  Square queries, keys, writing_keys, whole;
};

// Adds the products of these tokens with each other, over these channels.
__device__ Decayed add_within_square(Products& sums, Chunk& chunk, const Square& decays, int down,
                                     int step) {
  const Operand queries = chunk.qk.left(QUERIES + down, step);
  const Operand keys = chunk.qk.left(KEYS + down, step);
  const auto is_diagonal = [](int e) { return Square::row(e) == Square::column(e); };
  add_product_where(sums.qk(down, down), queries, keys, is_diagonal);

  const Square q = widened(queries), k = widened(keys);
  Runs runs{decays, Square::of([](int) { return 1.0f; }), decays};
#pragma unroll
  for (int length = 1; length < SIDE; length *= 2) {
    const auto is_due = [=](int entry) { return is_split_at(length, entry); };
    const Square factors = runs.to_middle(length);
    const Operand scaled_keys = (k * factors).rounded();
    add_product_where(sums.kk(down, down), scaled_keys, scaled_keys, is_due);
    add_product_where(sums.qk(down, down), (q * factors).rounded(), scaled_keys, is_due);
    runs.join(length);
  }
  __syncwarp();  // all have read what the caller will overwrite
  return {q * runs.up_to, k * runs.up_to, k * runs.after, runs.whole};
}

// With each channel's decay. This leaves q and k in the chunk with theirs.
__device__ Products decayed_products(const Params& p, Chunk& chunk, Place place) {
  Products sums;
  ChannelGates gates[] = {{p, place, 0, 0}, {p, place, 1, 0}};
#pragma unroll 1
  for (int step = 0; step < KEY_SQUARES; ++step) {
    const auto add_square = [&](int down) {
      const Square decays = gates[down].decays(p, place, down, step);
      gates[down] = {p, place, down, step + 1};
      return add_within_square(sums, chunk, decays, down, step);
    };
    const Decayed first = add_square(0);
    chunk.qk.put(QUERIES, step, first.queries.rounded());
    chunk.qk.put(KEYS, step, first.keys.rounded());

    const Decayed second = add_square(1);
    sums.kk(1, 0).add_product(second.keys.rounded(), first.writing_keys.rounded());
    sums.qk(1, 0).add_product(second.queries.rounded(), first.writing_keys.rounded());
    chunk.qk.put(QUERIES + 1, step, (second.queries * first.whole).rounded());
    chunk.qk.put(KEYS + 1, step, (second.keys * first.whole).rounded());
    chunk.qk.put(WRITING_KEYS, step, (first.writing_keys * second.whole).rounded());
    chunk.qk.put(WRITING_KEYS + 1, step, second.writing_keys.rounded());
    const Square whole = first.whole * second.whole;
#pragma unroll
    for (int e = 0; e < Square::ENTRIES; ++e) {
      if (Square::row(e) == 0) chunk.decay[step * SIDE + Square::column(e)] = whole[e];
    }
  }
  return sums;
}
