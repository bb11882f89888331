// The blocks of a cluster hand each other their rows of x, in every way that there is.
//
// Constants: CLUSTER, and FIRST_WAY, which brings the enum whose members number the planes of
// `out`.

#include "common/ptx/async_copy.cuh"
#include "common/ptx/tma.cuh"

struct Params {
  TensorMap map;   // of x, as [1, blocks, THREADS]
  const float* x;  // [blocks, THREADS]
  float* out;      // [way, blocks, THREADS]
};

struct Shared {
  alignas(128) float multicast[CLUSTER][THREADS];
  alignas(16) float bulk[THREADS];
  uint4 sent_vectors[THREADS];
  float2 stored[THREADS];
  float own[THREADS], sent[THREADS], counted[THREADS], held[THREADS];
  uint32_t delivered;
  Mbarrier landed, copied, read;
};

constexpr int ROW_BYTES = THREADS * sizeof(float);

extern "C" __global__ void pass_around(const __grid_constant__ Params p) {
  __shared__ float variable[THREADS];
  Shared& shared = shared_memory<Shared>();
  const int t = threadIdx.x, rank = cluster_rank(), next = (rank + 1) % CLUSTER;
  const float* row = p.x + blockIdx.x * THREADS;
  const auto put = [&](Way way, float value) {
    p.out[(int(way) * gridDim.x + blockIdx.x) * THREADS + t] = value;
  };
  if (t == 0) {
    shared.landed.init(2);
    shared.copied.init(2 * THREADS);
    shared.read.init(THREADS);
    fence_mbarrier_init();
  }
  shared.own[t] = row[t];
  variable[t] = -row[t];
  cluster_sync();

  put(Way::rank, rank);
  put(Way::read, *cluster_pointer(shared.own + t, next));
  put(Way::read_variable, -*cluster_pointer(variable + t, next));
  shared.read.at(next).arrive();
  store_cluster(cluster_address(shared.stored + t, next), {0, row[t]});
  store_async(shared.sent + t, next, row[t], shared.landed);
  store_async(shared.sent_vectors + t, next, uint4{0, 0, __float_as_uint(row[t])}, shared.landed);
  if (t == 0) {
    shared.landed.deliver_to(next, shared.delivered, blockIdx.x);
    shared.landed.arrive_expecting((CLUSTER + 1) * ROW_BYTES + THREADS * (4 + 16));
    const int at[] = {0, int(blockIdx.x), 0};
    tma_multicast(shared.multicast[rank], p.map, at, shared.landed, (1 << CLUSTER) - 1);
    tma_load(shared.bulk, row, ROW_BYTES, shared.landed);
  }
  shared.landed.wait(0);
  put(Way::sent, shared.sent[t]);
  put(Way::sent_vector, __uint_as_float(shared.sent_vectors[t].z));
  put(Way::delivered, shared.delivered);
  put(Way::multicast, shared.multicast[t % CLUSTER][t]);
  put(Way::bulk, shared.bulk[t]);

  cp_async<4>(shared.counted + t, row + t);
  shared.copied.arrive_after_cp_async();
  cp_async<4>(shared.held + t, row + t);
  shared.copied.hold_for_cp_async();
  shared.copied.arrive();
  shared.copied.wait(0);
  put(Way::counted, shared.counted[THREADS - 1 - t]);
  put(Way::held, shared.held[THREADS - 1 - t]);

  shared.read.wait(0);
  cluster_sync();
  put(Way::stored, shared.stored[t].y);
}
