// Finds for each row the window that leaves the fewest escapes, and counts them. One large weight
// thus escapes itself, and does not push the small ones out. A warp takes a row.

#include "common/ptx/sync.cuh"
#include "common/row_grid.cuh"
#include "quant/lossless/window.cuh"

using namespace lossless;

struct Params {
  Rows<const bfloat16> x;
  Rows<int> surveys;  // [row, Survey]
  RowGrid rows;
  int width;
};

struct Shared {
  int gains[SHIFTS + 1];  // how many more weights have a code than under the shift before
};

extern "C" __global__ void __launch_bounds__(THREADS)
    measure_rows(const __grid_constant__ Params p) {
  int* gains = shared_memory<Shared>().gains;
  const bfloat16* row = p.rows.locate(blockIdx.x).in(p.x);
  for (int shift = threadIdx.x; shift <= SHIFTS; shift += THREADS) gains[shift] = 0;
  __syncthreads();
  wait_for_prior_kernel();

  for (int column = threadIdx.x; column < p.width; column += THREADS) {
    const Weight weight = Weight::at(row, column);
    if (weight.least_shift() > weight.greatest_shift()) continue;
    atomicAdd(&gains[weight.least_shift()], 1);
    atomicAdd(&gains[weight.greatest_shift() + 1], -1);
  }
  __syncthreads();
  if (threadIdx.x > 0) return;

  int best_shift = 0, most_held = 0;
  for (int shift = 0, held = 0; shift < SHIFTS; ++shift) {
    held += gains[shift];
    if (held > most_held) best_shift = shift, most_held = held;
  }
  int* survey = p.surveys.row(blockIdx.x);
  store_word(survey + SHIFT, best_shift);
  store_word(survey + ESCAPES, p.width - most_held);
}
