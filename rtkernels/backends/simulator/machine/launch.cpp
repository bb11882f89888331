// Runs a grid on the CPU, one cluster after another. Without clusters, each block is its own.

#ifdef __SSE__
#include <xmmintrin.h>
#endif

namespace simulator {

constexpr int SM_REGISTERS = 65536, MAX_THREAD_REGISTERS = 256;

// Kernels are compiled with -ftz=true, so denormals flush here too.
struct FlushDenormals {
#ifdef __SSE__
  static constexpr unsigned FLUSH_RESULTS_AND_INPUTS = 0x8040;
  const unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved | FLUSH_RESULTS_AND_INPUTS); }
  ~FlushDenormals() { _mm_setcsr(saved); }
#endif
};

void start_block(unsigned rank) {
  Block& block = cluster.blocks[rank];
  block.rank = rank;
  block.has_started = false;
  block.running = request->threads;
  block.spare_registers = 0;
  block.waiting_for_mbarriers.clear();
  block.waiting_for_registers.clear();
  for (NamedBarrier& barrier : block.barriers) {
    barrier.expected = barrier.passed = 0;
    barrier.waiting.clear();
  }
  for (int first = 0; first < request->threads; first += LANES) {
    Warp& warp = block.warps[first / LANES];
    warp.running = warp.arrived = 0;
    warp.products.clear();
  }
  start_shared_memory(block);
}

void start_thread(Thread& thread, Block& block, unsigned index) {
  thread.continuation = thread.start;
  thread.block = &block;
  thread.warp = &block.warps[index / LANES];
  thread.index = index;
  thread.running = true;
  thread.cluster_phase = -1;
  thread.registers = std::min(SM_REGISTERS / request->threads / 8 * 8, MAX_THREAD_REGISTERS);
  thread.products_started = 0;
  thread.copies.clear();
  thread.stores.clear();
  thread.warp->lanes[thread.lane()] = &thread;
  thread.warp->running |= 1u << thread.lane();
}

void run_cluster() {
  cluster.running = request->threads * request->cluster;
  cluster.arrived = cluster.phase = 0;
  cluster.waiting.clear();
  for (int rank = 0; rank < request->cluster; ++rank) {
    start_block(rank);
    for (int index = 0; index < request->threads; ++index) {
      start_thread(*threads[rank * request->threads + index], cluster.blocks[rank], index);
    }
  }
  ready.clear();
  for (int step = 0; step < cluster.running; ++step) {
    ready.push_back(threads[cluster.reversed ? step : cluster.running - 1 - step]);
  }
  current = nullptr;
  switch_context(main_context, next_context());
  for (; !transfers.empty(); transfers.pop_back()) delete transfers.back();
}

const char* refusal() {
  if (request->threads < 1 || request->threads > MAX_THREADS)
    return "a block has 1 to 1024 threads";
  if (request->params_bytes > MAX_PARAMS_BYTES) return "Params is larger than 4096 bytes";
  if (request->cluster < 1 || request->cluster > MAX_CLUSTER) return "a cluster has 1 to 16 blocks";
  if (request->grid.x % request->cluster) return "the grid does not consist of whole clusters";
  if (variables.bytes + request->dynamic_shared_bytes > request->shared_bytes_limit) {
    return "with its __shared__ variables, a block needs more shared memory than this GPU has";
  }
  while (threads.size() < request->threads * request->cluster) {
    if (!create_fiber()) return "there is no memory for the threads' stacks";
  }
  return nullptr;
}

// Gives a message if the kernel faulted, and null if not.
extern "C" SIMULATOR_EXPORT const char* run_grid(const LaunchRequest* launch) {
  request = launch;
  find_shared_variables();
  if (const char* message = refusal()) return message;
  const FlushDenormals flush;
  std::memcpy(params, launch->params, launch->params_bytes);
  grid_size = launch->grid;
  block_size = {unsigned(launch->threads), 1, 1};
  fault[0] = '\0';

  const uint64_t plane = uint64_t(grid_size.x) * grid_size.y;
  const uint64_t clusters = plane * grid_size.z / launch->cluster;
  for (uint64_t step = 0; step < clusters && !fault[0]; ++step) {
    const uint64_t number = launch->reversed ? clusters - 1 - step : step;
    const uint64_t block = number * launch->cluster;
    cluster.first_block = block % grid_size.x;
    cluster.reversed = (number % 2 == 1) != launch->reversed;
    block_index.y = block % plane / grid_size.x;
    block_index.z = block / plane;
    run_cluster();
  }
  return fault[0] ? fault : nullptr;
}

}  // namespace simulator
