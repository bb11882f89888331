// Gives each row its place in the list of escapes, and the list's size. One block does it all.

#include "common/arrays.cuh"
#include "common/limits.cuh"
#include "common/ptx/sync.cuh"
#include "common/scan.cuh"
#include "quant/lossless/window.cuh"

using namespace lossless;

struct Params {
  Rows<int> surveys;  // [row, Survey]
  int* list_size;
  int rows;
};

struct Shared {
  ItemScan<THREADS> scan;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    place_lists(const __grid_constant__ Params p) {
  wait_for_prior_kernel();
  const auto entries = [&](int64_t row) {
    return max(load_word<int>(p.surveys.row(row) + ESCAPES) - 1, 0);
  };
  const auto place = [&](int64_t row, int64_t start, int64_t) {
    store_word(p.surveys.row(row) + LIST_START, int(start));
  };
  const int64_t size = scan_items(shared_memory<Shared>().scan, p.rows, entries, place);
  if (threadIdx.x == 0) store_word(p.list_size, int(min(size, int64_t(MAX_INT32))));
}
