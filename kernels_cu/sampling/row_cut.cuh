// All that write_filtered needs to know of a row as a whole.
#pragma once

struct alignas(16) RowCut {
  float floor;     // the least value that stays
  float top;       // the largest
  float mass;      // of the tokens that stay, relative to the top
  int only_token;  // at temperature 0; else -1
};
