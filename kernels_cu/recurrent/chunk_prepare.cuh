// How one warp fills a Chunk.
#pragma once

#include "common/prefetch.cuh"
#include "common/scan.cuh"
#include "recurrent/channel_decay.cuh"

// A square of (I - N)^-1, for a strictly lower triangular N, and its transpose.
struct Inverse {
  Square plain = {}, transposed = {};

  __device__ static Inverse identity() {
    const Square ones = Square::of([](int e) { return Square::row(e) == Square::column(e); });
    return {ones, ones};
  }

  // Adds X N Y. The entries are near one whatever T is, so the products are in float16.
  __device__ void add_corners(const Square& x, const Square& n, const Square& y_transposed) {
    Square ny_transposed = {};
    mma<float16>(ny_transposed, y_transposed.rounded<float16>(), n.rounded<float16>());
    const Fragment left = x.rounded<float16>(), right = ny_transposed.rounded<float16>();
    mma<float16>(plain, left, right);
    mma<float16>(transposed, right, left);
  }
};

// If two halves on the diagonal have the inverses Y and X, the corner below them is X N Y. Doubling
// so is as stable as substitution, where a series in powers of N cancels badly once keys are alike.
__device__ Inverse invert(const Square& n) {
  const auto corners = [&](int half) {
    return Square::of([&](int e) { return is_split_at(half, e) ? n[e] : 0.0f; });
  };
  Inverse x = Inverse::identity();
  mma<float16>(x.transposed, x.plain.rounded<float16>(), corners(1).rounded<float16>());
  x.plain = x.plain + corners(1);
#pragma unroll
  for (int half = 2; half < FRAGMENT; half *= 2)
    x.add_corners(x.plain, corners(half), x.transposed);
  return x;
}

__device__ Triangle<Inverse> invert(const Triangle<Square>& n) {
  const Inverse first = invert(n(0, 0)), second = invert(n(1, 1));
  Inverse corner;
  corner.add_corners(second.plain, n(1, 0), first.transposed);
  return {first, corner, second};
}

// A number that each lane has for its token, as the rows or the columns of a square see it.
__device__ Square over_rows(float own, int down) {
  const float rows[] = {__shfl_sync(FULL_WARP, own, down * FRAGMENT + Square::row(0)),
                        __shfl_sync(FULL_WARP, own, down * FRAGMENT + Square::row(2))};
  return Square::of([&](int e) { return rows[e / 2 % 2]; });
}

__device__ Square over_columns(float own, int across) {
  Square square;
#pragma unroll
  for (int e = 0; e < Square::ENTRIES; ++e) {
    const bool is_known = e / 2 % 2;  // from the row above
    square[e] = is_known ? square[e - 2]
                         : __shfl_sync(FULL_WARP, own, across * FRAGMENT + Square::column(e));
  }
  return square;
}

struct Spread {
  Square squares[TOKEN_SQUARES];

  __device__ Spread(Square (*over)(float, int), float own) : squares{over(own, 0), over(own, 1)} {}
  __device__ const Square& operator[](int index) const { return squares[index]; }
};

// The entries of g and beta for the token that a lane stands for.
struct TokenGates {
  Vector<Decay, 1> g = {};
  Beta beta = {};

  __device__ TokenGates(const Params& p, Place place) {
    if (lane_index() >= place.tokens_left) return;
    const int token = place.first_token + lane_index();
    if (!PER_CHANNEL) g = load<1>(p.g.row(token, place.head));
    if (DELTA) beta = load<1>(p.beta.row(token, place.head))[0];
  }
};

// That token's numbers. Past the request's end it changes nothing.
struct TokenFactors {
  float log2_decay = 0.0f;  // from the chunk's start; 0 if the decay is per channel
  float beta = 0.0f;
  float q = 1.0f;
  float k = 1.0f;
  float skip = 0.0f;

  __device__ TokenFactors(const Params& p, Place place, TokenGates gates) {
    if (lane_index() < place.tokens_left) {
      const float log = PER_CHANNEL ? 0.0f : log_decays(p, gates.g, place.head, 0)[0];
      log2_decay = log2_decay_of(log);
      beta = DELTA ? strength(gates.beta) : SELECTIVE ? time_step(p, gates.g[0], place.head) : 1.0f;
    }
    if (SELECTIVE) skip = p.skips[place.head];
    if (!PER_CHANNEL) log2_decay = scan_lanes(log2_decay);
  }

  __device__ float log2_chunk_decay() const {
    return __shfl_sync(FULL_WARP, log2_decay, CHUNK - 1);
  }
  __device__ float write() const { return k * exp2_approx(log2_chunk_decay() - log2_decay); }

  __device__ void put(Chunk& chunk) const {
    chunk.erase[lane_index()] = -k * exp2_approx(log2_decay);
    chunk.query[lane_index()] = q * exp2_approx(log2_decay);
    if (!PER_CHANNEL && lane_index() == CHUNK - 1) chunk.decay[0] = exp2_approx(log2_decay);
  }
};

// Turns the products into -L and P.
__device__ void apply_factors(Products& products, const TokenFactors& own) {
  const Spread log_to(over_rows, own.log2_decay), log_from(over_columns, own.log2_decay);
  const Spread query(over_rows, own.q), erase(over_rows, -own.beta * own.k);
  const Spread key(over_columns, own.k);
  for_triangle([&](int down, int across) {
    const Square factors = Square::of([&](int e) {
      const float decay = PER_CHANNEL ? 1.0f : exp2_approx(log_to[down][e] - log_from[across][e]);
      if (down == across && Square::column(e) > Square::row(e)) return 0.0f;
      return NORMALIZES ? decay * key[across][e] : decay;
    });
    products.qk(down, across) = products.qk(down, across) * factors * query[down];
    products.kk(down, across) = products.kk(down, across) * factors * erase[down];
  });
}

// Those of P, to_outputs and to_writes. By the whole warp, which leaves them in the chunk too.
struct MixingUnits {
  Unit scores, outputs, writes;

  __device__ MixingUnits(Chunk& chunk, const Triangle<Square>& p, const TokenFactors& own) {
    if (!HAS_UNITS) return;
    const float score = NORMALIZES ? 1.0f : largest_magnitude(p(0, 0), p(1, 0), p(1, 1));
    const float beta = reduce_lanes(fabsf(own.beta), Max{});
    const float strength = reduce_lanes(own.write() * fabsf(own.beta), Sum{});
    if (DELTA) scores = Unit::around(score);  // only then is P an operand
    outputs = Unit::around(fmaxf(score * beta, fabsf(own.skip)));
    writes = Unit::around(strength);
    if (lane_index() > 0) return;
    chunk.strength = strength;
    chunk.output_unit = outputs;
  }
};

__device__ void put_mixing(Chunk& chunk, const Triangle<Square>& minus_l, const Triangle<Square>& p,
                           const TokenFactors& own) {
  using Score = TypeIf<NORMALIZES, float16, T>;  // the more precise, if they are at most one
  const MixingUnits units(chunk, p, own);
  const Triangle<Inverse> inverse =
      DELTA ? invert(minus_l) : Triangle<Inverse>{Inverse::identity(), {}, Inverse::identity()};
  const Spread write(over_rows, own.write() / units.writes), beta(over_columns, own.beta);
  for_triangle([&](int down, int across) {
    Square to_outputs = DELTA ? Square() : p(down, across);
#pragma unroll
    for (int middle = across; DELTA && middle <= down; ++middle) {
      mma<Score>(to_outputs, (p(down, middle) * (Unit() / units.scores)).rounded<Score>(),
                 inverse(middle, across).transposed.rounded<Score>());
    }
    const Square to_writes = write[down] * inverse(down, across).plain;
    chunk.mixing.put(TO_WRITES + down, across, (to_writes * beta[across]).rounded<T>());
    to_outputs = to_outputs * (beta[across] * (units.scores / units.outputs));
    if (SELECTIVE && down == across)
      to_outputs = to_outputs + Inverse::identity().plain * (own.skip / units.outputs);
    chunk.mixing.put(TO_OUTPUTS + down, across, to_outputs.rounded<T>());
  });
}

// Starts to bring in q and k, as one group of copies.
__device__ void fetch_keys(const Params& p, Chunk& chunk, Place place) {
  const int first = place.first_token, key_head = key_head_of(place.head);
  chunk.qk.start_copy_in(QUERIES, p.q.row(first, key_head), p.q.strides[0], place.tokens_left);
  chunk.qk.start_copy_in(KEYS, p.k.row(first, key_head), p.k.strides[0], place.tokens_left);
  cp_async_commit();
  if (PER_CHANNEL && lane_index() < place.tokens_left) {
    prefetch_row<KEY_DIM>(p.g.row(first + lane_index(), place.head));
  }
}

// Past this, a key's norm overflows, or in float16 its reciprocal leaves `to_writes` too few bits.
constexpr float MAX_KEY_SQUARES = is_same<T, float16> ? 0x1p20f : 0x1p120f;

// A NaN makes the chunk fail, which leaves the request to the recurrent kernel.
__device__ float norm_factor_within(float squares, float most) {
  return squares > most ? NAN : norm_factor(squares);
}

// Does all the rest, after fetch_keys.
__device__ void prepare_chunk(const Params& p, Chunk& chunk, Place place, TokenGates gates) {
  const T* values = p.v.row(place.first_token, place.head) + place.first_column;
  chunk.values.start_copy_in(0, values, p.v.strides[0], place.tokens_left);
  cp_async_commit();
  TokenFactors own(p, place, gates);
  cp_async_wait<1>();
  __syncwarp();

  static_assert(DELTA || !NORMALIZES);
  if (NORMALIZES) own.q = norm_factor_within(sum_of_squares(chunk, QUERIES), 0x1p120f);
  float k_squares = NORMALIZES && PER_CHANNEL ? sum_of_squares(chunk, KEYS) : 0.0f;
  Products products = PER_CHANNEL ? decayed_products(p, chunk, place) : plain_products(chunk);
  if (NORMALIZES) {
    if (!PER_CHANNEL) k_squares = diagonal_by_lane(products.kk(0, 0), products.kk(1, 1));
    // The large factor of a key of zeros could overflow float16 before it meets those zeros.
    own.k = k_squares == 0.0f ? 0.0f : norm_factor_within(k_squares, MAX_KEY_SQUARES);
  }
  own.put(chunk);
  apply_factors(products, own);
  put_mixing(chunk, products.kk, products.qk, own);
  cp_async_wait<0>();
}
