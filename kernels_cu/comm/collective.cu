// A collective among the GPUs of one machine. With `count` elements in a part:
//
//   all_reduce       y = the sum of the ranks' x
//   reduce_scatter   y = the sum of the ranks' x[rank]
//   all_gather       y[r] = rank r's x
//   all_to_all       y[r] = rank r's x[rank]
//
// Blocks take pieces of a part in turn, each through its own lane. Latency bounds the speed of a
// small call, and the links between the GPUs that of a large one.
//
// Constants: T (element type), KIND, and those of all_reduce.cuh.

#include "comm/all_reduce.cuh"
#include "common/ptx/sync.cuh"

struct Params {
  Peers peers;
  const T* x;
  T* y;
  int64_t count;
  int piece;
};

// A template, so that the branches that add are not compiled for integers.
template <typename Element>
__device__ void run_piece(Lane& lane, const Element* x, Element* y, int64_t part, int count) {
  if constexpr (KIND == Kind::all_reduce) {
    all_reduce(lane, x, y, count);
  } else if constexpr (KIND == Kind::reduce_scatter) {
    store_sums(y, send_to_all(lane, x, part, count), count);
  } else {
    const Boxes boxes = send_to_all(lane, x, KIND == Kind::all_to_all ? part : 0, count);
    for_each_rank([&](int rank, Team team) {
      copy_elements<VECTOR>(y + rank * part, boxes.of<const Element>(rank), count, team);
    });
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) collective(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_prior_kernel();
  Lane lane(p.peers);
  const int64_t step = int64_t(gridDim.x) * p.piece;
  for (int64_t start = int64_t(blockIdx.x) * p.piece; start < p.count; start += step) {
    run_piece(lane, p.x + start, p.y + start, p.count, min(p.count - start, int64_t(p.piece)));
  }
}
