// Each token's place among those of its kind: text if its type is 0, and else image. One block.

#include "totals.cuh"

struct Params {
  const Ints<> token_type_ids;
  Ints<> text_index;
  Ints<> image_index;
};

extern "C" __global__ void rank_modalities(const __grid_constant__ Params p) {
  const auto is_text = [&](int64_t token) { return p.token_type_ids[token] == 0; };
  running_total(p.token_type_ids.all.rows, is_text, [&](int64_t token, int64_t texts, bool text) {
    (text ? p.text_index : p.image_index)[token] = text ? texts : token - texts;
  });
}
