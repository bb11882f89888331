// A token's residual streams, and how a block's result y goes back into them:
//
//   new[j] = post[j] y + sum over i of comb[i][j] old[i]
//
// Constants: T (element type), STREAMS, PIECE (elements that rows are aligned to), HAS_COMB
// (without it, comb is the identity).
#pragma once

#include "common/arrays.cuh"
#include "common/run_product.cuh"

// The same run of columns of each stream.
struct Runs {
  Run<T> streams[STREAMS];

  __device__ static Runs load(const Rows<const T>& array, int token, int start, int end) {
    Runs runs;
#pragma unroll
    for (int i = 0; i < STREAMS; ++i) {
      runs.streams[i] = load_run<PIECE>(array.row(token, i), start, end);
    }
    return runs;
  }

  __device__ void store(const Rows<T>& array, int token, int start, int end) const {
#pragma unroll
    for (int i = 0; i < STREAMS; ++i) store_run<PIECE>(array.row(token, i), start, end, streams[i]);
  }
};

// A field of Params.
struct Update {
  Rows<const T> y;         // [token, hidden]
  Rows<const float> post;  // [token, STREAMS]
  Rows<const float> comb;  // [token, STREAMS, STREAMS]
  Rows<T> new_streams;     // [token, STREAMS, hidden], which may be the old ones

  // A token's gates, counted as they lie in a Mixer.
  __device__ const float* gate(int token, uint32_t index) const {
    const bool is_post = index < STREAMS;
    return (is_post ? post.row(token) : comb.row(token, index / STREAMS - 1)) + index % STREAMS;
  }
};

// One token's share of an Update.
struct Mixer {
  float post[STREAMS];
  float comb[STREAMS][STREAMS];

  __device__ void load(const Update& update, int token) {
#pragma unroll
    for (int i = 0; i < STREAMS; ++i) {
      post[i] = load_word<float>(update.post.row(token) + i);
#pragma unroll
      for (int j = 0; HAS_COMB && j < STREAMS; ++j) {
        comb[i][j] = load_word<float>(update.comb.row(token, i) + j);
      }
    }
  }

  __device__ Runs operator()(const Runs& old, const Run<T>& y) const {
    Runs mixed;
#pragma unroll
    for (int j = 0; j < STREAMS; ++j) {
      Run<float> sums = HAS_COMB ? Run<float>{} : to_floats(old.streams[j]);
#pragma unroll
      for (int i = 0; HAS_COMB && i < STREAMS; ++i) add_multiple(sums, comb[i][j], old.streams[i]);
      add_multiple(sums, post[j], y);
      mixed.streams[j] = from_floats<T>(sums);
    }
    return mixed;
  }
};
