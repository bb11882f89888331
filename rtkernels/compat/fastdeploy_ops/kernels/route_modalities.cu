// Where the rows of text and of images go. To scatter, that is each token's row of its own kind;
// to gather, each such row's token. Other entries are left alone.

#include "tensors.cuh"

struct Params {
  const Ints<> token_type_ids;
  const Ints<> text_index;
  const Ints<> image_index;
  Ints<> text_rows;
  Ints<> image_rows;
  bool is_scatter;
};

extern "C" __global__ void route_modalities(const __grid_constant__ Params p) {
  for (int64_t token : in_grid(p.token_type_ids.all.rows)) {
    const bool is_text = p.token_type_ids[token] == 0;
    const int64_t row = (is_text ? p.text_index : p.image_index)[token];
    (is_text ? p.text_rows : p.image_rows)[p.is_scatter ? token : row] = p.is_scatter ? row : token;
  }
}
