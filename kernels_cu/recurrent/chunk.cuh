// A chunk of tokens in shared memory, with all that does not depend on the state worked out.
//
// Let S be the state before the chunk, and D[i][j] the decay from token j to token i. With
//   L[i][j] = beta[i] D[i][j] k[i].k[j] for j < i,   P[i][j] = D[i][j] q[i].k[j] for j <= i,
// the rows u of problem.cuh are U = (I + L)^-1 diag(beta) E, where E = V + erase K S. So
//   out = scale (query Q S + to_outputs E),   to_outputs = P (I + L)^-1 diag(beta)
//   S = decay S + K^T to_writes E,            to_writes = write (I + L)^-1 diag(beta)
// Here erase, query and write are a factor per token: its norm, and its decay from the chunk's
// start or to its end; erase is negative. No exponent is ever negated, so strong decay only
// underflows.
#pragma once

#include "recurrent/fragments.cuh"
#include "recurrent/problem.cuh"
#include "recurrent/units.cuh"

constexpr int CHUNK = WARP_SIZE;  // tokens: a lane for each
constexpr int TOKEN_SQUARES = CHUNK / FRAGMENT, KEY_SQUARES = KEY_DIM / FRAGMENT;
constexpr int BLOCK_COLUMNS = STATE_WARPS * FRAGMENT;

// As good as no memory at all, and it keeps sums of logarithms finite and precise.
constexpr float MIN_LOG_DECAY = -60.0f;

__device__ inline float log2_decay_of(float log) {
  return LOG2_E * (log < MIN_LOG_DECAY ? MIN_LOG_DECAY : log);
}

// A lower triangular matrix over a chunk's tokens.
template <typename Part>
struct Triangle {
  Part parts[TOKEN_SQUARES * (TOKEN_SQUARES + 1) / 2];

  __device__ Part& operator()(int down, int across) { return parts[down + across]; }
  __device__ const Part& operator()(int down, int across) const { return parts[down + across]; }
};

template <typename Function>
__device__ void for_triangle(Function visit) {
  static_assert(TOKEN_SQUARES == 2);
  visit(0, 0);
  visit(1, 0);
  visit(1, 1);
}

// Matrices that lie above each other can be one operand. These are their first rows of squares.
//
// Decay that differs by channel is no factor of a token, so it is multiplied into q and k: that
// from the chunk's start in place, and that to its end into a second copy of k.
constexpr int KEYS = 0, QUERIES = TOKEN_SQUARES;
constexpr int WRITING_KEYS = PER_CHANNEL ? 2 * TOKEN_SQUARES : KEYS;
constexpr int TO_WRITES = 0, TO_OUTPUTS = TOKEN_SQUARES;

struct Chunk {
  SquareTile<(PER_CHANNEL ? 3 : 2) * CHUNK, KEY_DIM> qk;
  SquareTile<2 * CHUNK, CHUNK> mixing;
  SquareTile<CHUNK, BLOCK_COLUMNS> values;  // the outputs take their place
  float erase[CHUNK];
  float query[CHUNK];
  float decay[PER_CHANNEL ? KEY_DIM : 1];
  float strength;  // of all its tokens; to_writes counts in the unit around it
  Unit output_unit;
};

// Where a chunk lies in the arguments.
struct Place {
  int head;
  int first_column;
  int first_token;
  int tokens_left;  // in its request, from its first on
};
