// What the walk over a request's draft leaves for the draw of its final token.
#pragma once

#include "common/random.cuh"

// The start of a row of int32s. The rejected tokens follow it.
struct alignas(8) Stop {
  int row;  // of the request's target rows
  int num_rejected;
};
constexpr int STOP_WORDS = sizeof(Stop) / sizeof(int32_t);

// A field of Params: a request's random numbers, from the caller's arrays if there are any.
struct Coins {
  Seeds seeds;
  Rows<const float> given;  // [batch, places, 1]
  Floats given_final;

  // Decides on the draft, or among the children of the node, at this place.
  __device__ float at(int request, int place) const {
    return are_given() ? load_word<float>(given.row(request, place))
                       : draw(request, FINAL_DRAWS + place);
  }

  __device__ float for_chunk(int request) const {
    return are_given() ? given_final[request] : draw(request, 0);
  }

  // The caller's one number serves both draws. One of our own keeps rare tokens' odds exact.
  __device__ float for_token(int request, float left_over) const {
    return are_given() ? left_over : draw(request, 1);
  }

  static constexpr int FINAL_DRAWS = 2;

  __device__ bool are_given() const { return given_final.data != nullptr; }

  __device__ float draw(int request, int index) const {
    return seeds.for_row(request, RandomStream::verify).uniform(index);
  }
};
