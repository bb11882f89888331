// A request's random numbers, from the caller's arrays if there are any.
#pragma once

#include "common/random.cuh"
#include "speculative/float_table.cuh"

// A field of Params.
struct Coins {
  static constexpr int FINAL_DRAWS = 2;  // come first in the stream: for_chunk and for_token

  Seeds seeds;
  FloatTable given;  // [batch, places]
  Floats given_final;

  // Decides on the draft, or among the children of the node, at this place.
  __device__ float at(int request, int place) const {
    return given ? given(request, place) : draw(request, FINAL_DRAWS + place);
  }

  __device__ float for_chunk(int request) const {
    return given_final.data ? given_final[request] : draw(request, 0);
  }

  // The caller's one number serves both draws. One of our own keeps rare tokens' odds exact.
  __device__ float for_token(int request, float left_over) const {
    return given_final.data ? left_over : draw(request, 1);
  }

  __device__ float draw(int request, int index) const {
    return seeds.for_row(request, RandomStream::verify).uniform(index);
  }
};
