// Runs a grid on the CPU: blocks one after another, and a block's threads as fibers.
//
// A thread runs until it must wait, and a warp as far ahead of the others as its barriers allow.
// Odd blocks take their threads in reverse, since a missing barrier often passes in one order.

#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <deque>
#include <vector>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

namespace simulator {

dim3 thread_index, block_index, block_size, grid_size;

namespace {

constexpr int MAX_THREADS = 1024;
constexpr int BARRIERS = 16;
constexpr int MAX_PARAMS_BYTES = 4096;
constexpr size_t STACK_BYTES = 256 * 1024;
constexpr unsigned char POISON = 0xFF;  // NaN in every float type

struct Span {
  uintptr_t begin, end;

  bool holds(uintptr_t address, int bytes) const {
    return address >= begin && address + bytes <= end;
  }
};

struct LaunchRequest {
  void (*run_thread)(const void* params);
  const void* params;
  int params_bytes;
  dim3 grid;
  int threads;
  bool reversed;
  int num_spans;
  const Span* spans;
};

using Context = void* [5];  // what __builtin_setjmp saves

struct DeferredCopy {
  void* destination;
  const void* source;
  int bytes, source_bytes, group;
};

struct Fiber {
  Context start, resume;
  void** continuation;
  Span stack;
  bool running;
  Site waiting_at;
  std::deque<DeferredCopy> copies;
  int open_group;
};

struct Warp {
  unsigned running, arrived;
  unsigned masks[LANES];
  WarpFunction functions[LANES];
  void* operands[LANES];
};

struct Barrier {
  int expected;
  int passed;  // threads that arrived and went on
  std::vector<int> waiting;
};

Fiber fibers[MAX_THREADS];
Warp warps[MAX_THREADS / LANES];
Barrier barriers[BARRIERS];
std::vector<int> ready;  // the last runs next
int num_fibers, num_running;
bool threads_reversed;

const LaunchRequest* request;
alignas(64) char params[MAX_PARAMS_BYTES];
alignas(1024) unsigned char shared[SHARED_BYTES];
int shared_bytes_in_use;
Context main_context;
char fault[1024];

// The builtins save three words, where swapcontext would make a system call.
[[noreturn]] __attribute__((noinline)) void jump(void** context) { __builtin_longjmp(context, 1); }

__attribute__((noinline)) void switch_context(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

[[noreturn]] void report_deadlock() {
  int stuck = 0;
  while (!fibers[stuck].running) ++stuck;
  thread_index.x = stuck;
  fail("deadlock: other threads never arrive", fibers[stuck].waiting_at);
}

void** next_context() {
  if (ready.empty() && num_running > 0) report_deadlock();
  if (ready.empty()) return main_context;
  thread_index.x = ready.back();
  ready.pop_back();
  return fibers[thread_index.x].continuation;
}

void suspend(Site site) {
  Fiber& self = fibers[thread_index.x];
  self.waiting_at = site;
  self.continuation = self.resume;
  switch_context(self.resume, next_context());
}

void release_if_complete(Barrier& barrier) {
  const size_t expected = barrier.expected ? barrier.expected : num_running;
  if (barrier.waiting.size() + barrier.passed < expected) return;
  ready.insert(ready.end(), barrier.waiting.rbegin(), barrier.waiting.rend());
  barrier.waiting.clear();
  barrier.passed = 0;
}

void run_if_complete(int warp_index, int lane) {
  Warp& warp = warps[warp_index];
  const unsigned members = warp.masks[lane] & warp.running;
  if ((warp.arrived & members) != members) return;
  void* operands[LANES];
  for (int step = 0; step < LANES; ++step) {
    const int other = threads_reversed ? step : LANES - 1 - step;
    const bool is_member = members >> other & 1;
    operands[other] = is_member ? warp.operands[other] : nullptr;
    if (!is_member) continue;
    if (warp.functions[other] != warp.functions[lane]) {
      fail("lanes of a warp are in different collectives", fibers[thread_index.x].waiting_at);
    }
    ready.push_back(warp_index * LANES + other);
  }
  warp.arrived &= ~members;
  warp.functions[lane](operands);
}

// As on a GPU, nobody waits for a thread that has exited.
void exit_thread() {
  const int warp_index = thread_index.x / LANES;
  Warp& warp = warps[warp_index];
  fibers[thread_index.x].running = false;
  warp.running &= ~(1u << thread_index.x % LANES);
  --num_running;
  for (int lane = 0; lane < LANES && warp.arrived; ++lane) {
    if (warp.arrived >> lane & 1) run_if_complete(warp_index, lane);
  }
  release_if_complete(barriers[0]);
}

[[noreturn]] __attribute__((noinline)) void run_current_thread() {
  request->run_thread(params);
  exit_thread();
  jump(next_context());
}

void fiber_main() {
  if (!__builtin_setjmp(fibers[num_fibers].start)) jump(main_context);
  run_current_thread();
}

__attribute__((noinline)) void create_fiber() {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char* stack =
      static_cast<char*>(mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0));
  fibers[num_fibers].stack = {uintptr_t(stack), uintptr_t(stack) + STACK_BYTES};
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = STACK_BYTES - num_fibers % 64 * 320;  // spreads them over cache sets
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(main_context)) setcontext(&context);
  ++num_fibers;
}

void run_block() {
  std::memset(shared, POISON, shared_bytes_in_use);
  for (Barrier& barrier : barriers) barrier = {};
  for (Warp& warp : warps) warp.running = warp.arrived = 0;
  ready.clear();
  num_running = request->threads;
  for (int step = 0; step < request->threads; ++step) {
    const int thread = threads_reversed ? step : request->threads - 1 - step;
    Fiber& fiber = fibers[thread];
    fiber.continuation = fiber.start;
    fiber.running = true;
    fiber.copies.clear();
    warps[thread / LANES].running |= 1u << thread % LANES;
    ready.push_back(thread);
  }
  switch_context(main_context, next_context());
}

// Kernels are compiled with -ftz=true, so denormals flush here too.
struct FlushDenormals {
#ifdef __SSE__
  static constexpr unsigned FLUSH_RESULTS_AND_INPUTS = 0x8040;
  const unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved | FLUSH_RESULTS_AND_INPUTS); }
  ~FlushDenormals() { _mm_setcsr(saved); }
#endif
};

}  // namespace

void fail(const char* message, Site site) {
  std::snprintf(fault, sizeof fault, "%s(%d): %s (block %u, %u, %u; thread %u)", site.file,
                site.line, message, block_index.x, block_index.y, block_index.z, thread_index.x);
  jump(main_context);
}

void barrier(int id, int count, Site site) {
  Barrier& barrier = barriers[id];
  if (!barrier.waiting.empty() && fibers[barrier.waiting[0]].waiting_at.line != site.line &&
      count == 0) {
    fail("threads of a block are at different barriers", site);
  }
  barrier.expected = count;
  barrier.waiting.push_back(thread_index.x);
  release_if_complete(barrier);
  suspend(site);
}

void arrive(int id, int count) {
  barriers[id].expected = count;
  ++barriers[id].passed;
  release_if_complete(barriers[id]);
}

void warp_collective(unsigned mask, WarpFunction function, void* operand, Site site) {
  const int warp_index = thread_index.x / LANES, lane = thread_index.x % LANES;
  Warp& warp = warps[warp_index];
  fibers[thread_index.x].waiting_at = site;
  warp.masks[lane] = mask;
  warp.functions[lane] = function;
  warp.operands[lane] = operand;
  warp.arrived |= 1u << lane;
  run_if_complete(warp_index, lane);
  suspend(site);
}

void* shared_memory(int bytes) {
  if (bytes > shared_bytes_in_use) {
    std::memset(shared + shared_bytes_in_use, POISON, bytes - shared_bytes_in_use);
    shared_bytes_in_use = bytes;
  }
  return shared;
}

void check_access(const void* pointer, int bytes, int alignment, Site site) {
  const uintptr_t address = uintptr_t(pointer);
  if (address & (alignment - 1)) fail("misaligned address", site);
  const Span shared_span{uintptr_t(shared), uintptr_t(shared) + shared_bytes_in_use};
  if (shared_span.holds(address, bytes)) return;
  for (int i = 0; i < request->num_spans; ++i) {
    if (request->spans[i].holds(address, bytes)) return;
  }
  if (fibers[thread_index.x].stack.holds(address, bytes)) return;
  Dl_info static_variable;  // which is what __shared__ declares
  if (!dladdr(pointer, &static_variable)) fail("address outside every array", site);
}

void defer_copy(void* destination, const void* source, int bytes, int source_bytes) {
  Fiber& self = fibers[thread_index.x];
  std::memset(destination, POISON, bytes);  // on a GPU the old content may go at any moment
  self.copies.push_back({destination, source, bytes, source_bytes, self.open_group});
}

void commit_copies() { ++fibers[thread_index.x].open_group; }

void wait_copies(int groups_left_pending) {
  Fiber& self = fibers[thread_index.x];
  const int first_pending = self.open_group - groups_left_pending;
  for (; !self.copies.empty() && self.copies.front().group < first_pending;
       self.copies.pop_front()) {
    const DeferredCopy& copy = self.copies.front();
    std::memset(copy.destination, 0, copy.bytes);
    std::memcpy(copy.destination, copy.source, copy.source_bytes);
  }
}

// Gives a message if the kernel faulted, and null if not.
extern "C" SIMULATOR_EXPORT const char* run_grid(const LaunchRequest* launch) {
  if (launch->threads < 1 || launch->threads > MAX_THREADS) return "a block has 1 to 1024 threads";
  if (launch->params_bytes > MAX_PARAMS_BYTES) return "Params is larger than 4096 bytes";
  while (num_fibers < launch->threads) create_fiber();
  const FlushDenormals flush;
  request = launch;
  std::memcpy(params, launch->params, launch->params_bytes);
  grid_size = launch->grid;
  block_size = {unsigned(launch->threads), 1, 1};
  shared_bytes_in_use = 0;
  fault[0] = '\0';

  const uint64_t plane = uint64_t(grid_size.x) * grid_size.y, blocks = plane * grid_size.z;
  for (uint64_t step = 0; step < blocks && !fault[0]; ++step) {
    const uint64_t block = launch->reversed ? blocks - 1 - step : step;
    block_index.x = block % grid_size.x;
    block_index.y = block % plane / grid_size.x;
    block_index.z = block / plane;
    threads_reversed = (block % 2 == 1) != launch->reversed;
    run_block();
  }
  return fault[0] ? fault : nullptr;
}

}  // namespace simulator
