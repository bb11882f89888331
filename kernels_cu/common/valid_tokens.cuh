// The `valid_tokens` option: rows from a count on are padding. Constants: HAS_VALID_TOKENS.
#pragma once

#include "common/row_tile.cuh"

struct ValidTokens {
  Integers counts;
  RowCounter expert;
  RowCounter token;
  bool keeps_padding;

  __device__ void mark(Place& place) const {
    place.keeps_padding = keeps_padding;
    if (HAS_VALID_TOKENS && place.columns.end > 0) {
      place.is_padding = token[place.index] >= counts[expert[place.index]];
    }
  }
};
