// Turns the result of `moe_sort` into the maps that FastDeploy's dispatches give. An expert's rows
// end at `ends`. Entries that no choice has are left alone.

#include "tensors.cuh"

struct Params {
  const Ints<> topk_ids;
  const Reals<OPTIONAL> topk_weights;
  const Ints<> rows;
  const Ints<> offsets;
  const Ints<> ends;
  Ints<OPTIONAL> places;            // `[tokens, top_k]`: among the expert's rows
  Ints<OPTIONAL> rows_by_expert;    // `[experts, tokens]`
  Ints<OPTIONAL> experts_by_token;  // `[tokens, experts]`
  Ints<OPTIONAL> row_tokens;
  Ints<OPTIONAL> row_experts;
  Reals<OPTIONAL> row_weights;
};

extern "C" __global__ void place_choices(const __grid_constant__ Params p) {
  const int64_t top_k = p.topk_ids.all.columns;
  for (int64_t choice : in_grid(p.topk_ids.all.rows * top_k)) {
    const int64_t token = choice / top_k, j = choice % top_k, expert = p.topk_ids(token, j);
    if (p.rows(token, j) < 0) continue;
    const int64_t place = p.rows(token, j) - p.offsets[expert];
    const int64_t row = greater(p.ends[expert - 1], 0) + place;
    p.places(token, j) = place;
    p.rows_by_expert(expert, token) = row;
    p.experts_by_token(token, expert) = expert;
    p.row_tokens[row] = token;
    p.row_experts[row] = expert;
    p.row_weights[row] = p.topk_weights(token, j);
  }
}
