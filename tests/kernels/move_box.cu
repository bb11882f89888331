// Has TMA load a box, shows how that lies in shared memory, and stores or adds it.
//
// Constants: AXES, BOX_BYTES, ADDS.

#include "common/ptx/tma.cuh"

struct Params {
  TensorMap source;
  TensorMap target;
  int from[5];
  int to[5];
  uint8_t* image;  // [BOX_BYTES]
};

struct Shared {
  alignas(1024) uint8_t box[BOX_BYTES];
  Mbarrier landed;
};

extern "C" __global__ void move_box(const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  int from[AXES], to[AXES];
#pragma unroll
  for (int i = 0; i < AXES; ++i) from[i] = p.from[i], to[i] = p.to[i];
  if (threadIdx.x == 0) {
    shared.landed.init(1);
    fence_mbarrier_init();
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    shared.landed.arrive_expecting(BOX_BYTES);
    tma_load(shared.box, p.source, from, shared.landed);
  }
  shared.landed.wait(0);
  for (int i = threadIdx.x; i < BOX_BYTES; i += THREADS) p.image[i] = shared.box[i];
  if (threadIdx.x > 0) return;
  if constexpr (ADDS) {
    tma_add(p.target, reinterpret_cast<int (&)[3]>(to), shared.box);
  } else {
    tma_store(p.target, to, shared.box);
  }
  tma_store_commit();
  tma_store_wait<0>();
}
