// Pads each expert's count to a `multiple`, and gives the running sums of those. One block.

#include "totals.cuh"

struct Params {
  const Ints<> counts;
  Ints<OPTIONAL> padded;
  Ints<> ends;
  int multiple;
};

extern "C" __global__ void sum_counts(const __grid_constant__ Params p) {
  const auto pad = [&](int64_t expert) {
    return ceil_div(int64_t(p.counts[expert]), p.multiple) * p.multiple;
  };
  running_total(p.counts.all.rows, pad, [&](int64_t expert, int64_t before, int64_t own) {
    p.padded[expert] = own;
    p.ends[expert] = before + own;
  });
}
