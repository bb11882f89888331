// The products of chunk_products.cuh where each channel has a decay of its own.
//
// The decay between two tokens is the product of what lies before and after any point between them.
// Taking the middle of the shortest aligned run that holds both, one product of scaled rows serves
// all pairs with runs of that length, and no factor is above one. The sums of logarithms over parts
// of runs come from the tensor cores too, as products with matrices of zeros and ones.
//
// That takes five products. Where a square's decay is mild, bfloat16 has the range for factors
// above one, and a single product does, with the square's start as the point for all pairs.
#pragma once

#include "common/ptx/narrow.cuh"
#include "recurrent/chunk_products.cuh"

constexpr int HALF = FRAGMENT / 2;

// Logarithms are summed as float16, times this. The least still fits, and few are subnormal.
constexpr float LOG_BOOST = 512.0f;

// The most halvings over a square that count as mild. Entries from 2^-30 to 2^31 then stay normal.
constexpr float MILD_HALVINGS = 96.0f;

// Entry by entry.
__device__ inline Fragment operator*(const Fragment& a, const Fragment& b) {
  Fragment product;
#pragma unroll
  for (int i = 0; i < 4; ++i) product[i] = fma_pair<T>(a[i], b[i], 0);
  return product;
}

// Picks tokens of a square for each row, from the row's own half, and both halves alike. It also
// takes the boost out again.
template <typename Predicate>
__device__ Fragment picking(Predicate is_picked) {
  const auto weight = [&](int e) {
    return is_picked(Square::row(e), Square::column(e)) ? 1.0f / LOG_BOOST : 0.0f;
  };
  const uint32_t pair = computed_once(pack_pair<float16>(weight(0), weight(1)));
  Fragment picks = {};
  picks[0] = picks[3] = pair;
  return picks;
}

__device__ inline bool is_up_to(int row, int token, int length) {
  return token / length == row / length && token <= row;
}

__device__ inline bool is_after(int row, int token, int length) {
  return token / length == row / length && token > row;
}

// What is the same for all channels. Level i has the runs of 2^i tokens.
struct Patterns {
  static constexpr int LEVELS = 4;

  Fragment up_to = picking([](int row, int token) { return is_up_to(row, token, HALF); });
  Fragment after = picking([](int row, int token) { return is_after(row, token, HALF); });
  Fragment to_middle[LEVELS];  // of a token's run; a run of one has none
  float is_due[LEVELS][2];     // 1 for a lane's entries of a quarter that the level serves, else 0

  __device__ Patterns() {
#pragma unroll
    for (int level = 0; level < LEVELS; ++level) {
      const int half = (1 << level) / 2;
      if (level > 0) {
        to_middle[level] = picking([=](int row, int token) {
          return row & half ? is_up_to(row, token, half) : is_after(row, token, half);
        });
      }
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        is_due[level][e] = level > 0 ? is_split_at(half, e) : Square::row(e) == Square::column(e);
      }
    }
  }
};

// The logarithms of decay of 16 channels (rows) and 16 tokens (columns).
struct Logs {
  RightFragment boosted;

  // For each token (row) and channel (column), their sum over the tokens that are picked.
  __device__ Square sum_over(const Fragment& picks) const {
    Square sums = {};
    mma<float16>(sums, picks, boosted);
    return sums;
  }

  __device__ Square decay_over(const Fragment& picks) const {
    const Square sums = sum_over(picks);
    return Square::of([&](int e) { return exp2_approx(sums[e]); });
  }
};

// Goes through g by squares, a step ahead of their use. Tokens past the request's end do not decay.
class GateReader {
 public:
  __device__ GateReader(const Params& p, Place place)
      : p(p), head(place.head), tokens_left(place.tokens_left - Square::column(0)) {
    corner = p.g.row(place.first_token + Square::column(0), head) + Square::row(0);
    fetch(0, 0);
    fetch(1, 0);
  }

  __device__ Logs take(int down, int step) {
    const Square logs = Square::of([&](int e) {
      const float log = log_decays(p, entries[down][e], head, step * FRAGMENT + Square::row(e))[0];
      return !GATED || exists(down, e) ? LOG_BOOST * log2_decay_of(log) : 0.0f;
    });
    fetch(down, min(step + 1, KEY_SQUARES - 1));
    return {logs.rounded<float16>()};
  }

 private:
  // Counted from the lane's first token, as `tokens_left` is.
  __device__ static int token_of(int down, int e) { return down * FRAGMENT + e / 4 * HALF + e % 2; }
  __device__ bool exists(int down, int e) const { return token_of(down, e) < tokens_left; }

  __device__ void fetch(int down, int step) {
    const Decay* first = computed_once(corner + step * FRAGMENT);
#pragma unroll
    for (int e = 0; e < Square::ENTRIES; ++e) {
      const Decay* source = first + token_of(down, e) * p.g.strides[0] + e / 2 % 2 * HALF;
      entries[down][e] = exists(down, e) ? load<1>(source) : Vector<Decay, 1>{};
    }
  }

  const Params& p;
  const int head, tokens_left;
  const Decay* corner;
  Vector<Decay, 1> entries[TOKEN_SQUARES][Square::ENTRIES];
};

// Of 8 tokens with 8 others: a lane's two entries of q.k, then its two of k.k.
using Quarter = Accumulator<HALF>;

// Of q and k with the `earlier` keys. `down` and `across` count halves of the squares.
__device__ inline void add_quarter(Quarter& sums, const Fragment& q, const Fragment& k,
                                   const Fragment& earlier, int down, int across) {
  mma<T>(sums, {uint4{q[down], k[down], q[down + 2], k[down + 2]}}, earlier[across],
         earlier[across + 2]);
}

// A square's decay from its first token on, up to its last, and from end to end.
struct Decays {
  Square up_to, after, whole;
};

// The products of a square's tokens with each other.
struct OwnProducts {
  Triangle<Quarter> quarters = {};

  // Adds those over 16 more channels.
  __device__ Decays add(const Fragment& q, const Fragment& k, const Logs& logs,
                        const Patterns& patterns) {
    if constexpr (is_same<T, bfloat16>) {
      const uint32_t all = pack_pair<float16>(1.0f / LOG_BOOST, 1.0f / LOG_BOOST);
      const Square whole = logs.sum_over({uint4{all, all, all, all}});
      const Square up_to = logs.sum_over({uint4{patterns.up_to[0], all, 0, patterns.up_to[3]}});
      float most = 0.0f;
#pragma unroll
      for (int e = 0; e < Square::ENTRIES; ++e) most = fmaxf(most, fabsf(whole[e & ~2]));
      if (__all_sync(FULL_WARP, most <= MILD_HALVINGS)) return add_mild(q, k, up_to, whole);
    }
    return add_by_levels(q, k, logs, patterns);
  }

  // Given the logarithms of these decays. Pairs above the diagonal get anything.
  __device__ Decays add_mild(const Fragment& q, const Fragment& k, const Square& log_up_to,
                             const Square& log_whole) {
    const Square up_to = Square::of([&](int e) { return exp2_approx(log_up_to[e]); });
    const Square undone = Square::of([&](int e) { return exp2_approx(-log_up_to[e]); });
    const Square whole = Square::of([&](int e) { return exp2_approx(log_whole[e & ~2]); });
    const Fragment later_q = q * up_to.rounded<T>(), later_k = k * up_to.rounded<T>();
    const Fragment earlier = k * undone.rounded<T>();
    for_triangle([&](int down, int across) {
      add_quarter(quarters(down, across), later_q, later_k, earlier, down, across);
    });
    return {up_to, whole * undone, whole};
  }

  // The last level, whose run is the square, needs no mask.
  __device__ Decays add_by_levels(const Fragment& q, const Fragment& k, const Logs& logs,
                                  const Patterns& patterns) {
    add_within_halves(q, k, patterns.is_due[0]);
#pragma unroll
    for (int level = 1; level < Patterns::LEVELS; ++level) {
      const Fragment factors = logs.decay_over(patterns.to_middle[level]).rounded<T>();
      add_within_halves(q * factors, k * factors, patterns.is_due[level]);
    }
    const Square up_to = logs.decay_over(patterns.up_to), after = logs.decay_over(patterns.after);
    const Square half = up_to * after;
    const auto is_lower = [](int e) { return e & 2; };
    const Fragment factors =
        Square::of([&](int e) { return is_lower(e) ? up_to[e] : after[e]; }).rounded<T>();
    add_quarter(quarters(1, 0), q * factors, k * factors, k * factors, 1, 0);
    return {Square::of([&](int e) { return is_lower(e) ? up_to[e] * half[e ^ 2] : up_to[e]; }),
            Square::of([&](int e) { return is_lower(e) ? after[e] : after[e] * half[e ^ 2]; }),
            Square::of([&](int e) { return half[e & ~2] * half[e | 2]; })};
  }

  __device__ void add_within_halves(const Fragment& q, const Fragment& k,
                                    const float (&is_due)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Quarter all = {};
      add_quarter(all, q, k, k, half, half);
#pragma unroll
      for (int i = 0; i < 4; ++i) quarters(half, half)[i] += is_due[i % 2] * all[i];
    }
  }

  __device__ void put(Square& qk, Square& kk) const {
    for_triangle([&](int down, int across) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const bool is_above = down == across && Square::column(i) > Square::row(i);
        qk.in_row(down, 2 * across + i) = is_above ? 0.0f : quarters(down, across)[i];
        kk.in_row(down, 2 * across + i) = is_above ? 0.0f : quarters(down, across)[2 + i];
      }
    });
  }
};

// This leaves q and k in the chunk with their decay.
__device__ Products decayed_products(const Params& p, Chunk& chunk, Place place) {
  const Patterns patterns;
  Products sums;
  OwnProducts own[TOKEN_SQUARES];
  GateReader gates(p, place);
#pragma unroll 1
  for (int step = 0; step < KEY_SQUARES; ++step) {
    Fragment q, k;
    const auto add_square = [&](int down) {
      q = chunk.qk.left(QUERIES + down, step);
      k = chunk.qk.left(KEYS + down, step);
      __syncwarp();  // all have read what will be overwritten
      return own[down].add(q, k, gates.take(down, step), patterns);
    };
    const auto put_decayed = [&](int down, const Square& from_start) {
      chunk.qk.put(QUERIES + down, step, q * from_start.rounded<T>());
      chunk.qk.put(KEYS + down, step, k * from_start.rounded<T>());
    };
    const Decays first = add_square(0);
    const Fragment earlier = k * first.after.rounded<T>();
    put_decayed(0, first.up_to);

    const Decays second = add_square(1);
    mma<T>(sums.kk(1, 0), k * second.up_to.rounded<T>(), earlier);
    mma<T>(sums.qk(1, 0), q * second.up_to.rounded<T>(), earlier);
    put_decayed(1, second.up_to * first.whole);
    chunk.qk.put(WRITING_KEYS, step, earlier * second.whole.rounded<T>());
    chunk.qk.put(WRITING_KEYS + 1, step, k * second.after.rounded<T>());
    const Square whole = first.whole * second.whole;
#pragma unroll
    for (int e = 0; e < Square::ENTRIES; ++e) {
      if (Square::row(e) == 0) chunk.decay[step * FRAGMENT + Square::column(e)] = whole[e];
    }
  }
#pragma unroll
  for (int i = 0; i < TOKEN_SQUARES; ++i) own[i].put(sums.qk(i, i), sums.kk(i, i));
  return sums;
}
