// What the walk over a request's draft leaves for the draw of its final token.
#pragma once

#include "common/types.cuh"

// The start of a row of int32s. The rejected tokens follow it.
struct alignas(8) Stop {
  int row;  // of the request's target rows
  int num_rejected;
};
constexpr int STOP_WORDS = sizeof(Stop) / sizeof(int32_t);
