// An index for each choice of each token, such as its expert. Choice j of a token has the number
// token * top_k + j.
//
// Constants: Index, Mapped (int32 or int64), HAS_MAP.
#pragma once

#include "common/arrays.cuh"
#include "common/divisor.cuh"

struct Choices {
  Rows<const Index> indices;  // [token, top_k]
  IndexDivisor top_k;
  int count;
  int first_index;
  int num_indices;
  const Mapped* map;  // if HAS_MAP, what each index stands for
  int map_size;

  __device__ int token(int choice) const { return top_k.quotient(choice); }

  // The choice's index counted from first_index, or -1 if it is not one of the num_indices.
  __device__ int operator[](int choice) const {
    int64_t index = load_word<Index>(indices.row(token(choice)) + top_k.remainder(choice));
    if (HAS_MAP) index = uint64_t(index) < map_size ? load_word<Mapped>(map + index) : -1;
    const uint64_t local = uint64_t(index) - first_index;
    return local < num_indices ? int(local) : -1;
  }
};
