// Runs a cluster's threads as fibers.
//
// A thread runs until it must wait, and a warp as far ahead of the others as its barriers allow.
// Every other cluster takes its threads and transfers in reverse, since a missing barrier often
// passes in one order.

#include <sys/mman.h>
#include <ucontext.h>

namespace simulator {

dim3 thread_index, block_index, block_size, grid_size;

constexpr size_t STACK_BYTES = 256 * 1024;

Threads threads;
Threads ready;  // the last runs next
std::vector<Transfer*> transfers;
Context main_context;
char fault[1024];

// The builtins save three words, where swapcontext would make a system call.
[[noreturn]] __attribute__((noinline)) void jump(void** context) { __builtin_longjmp(context, 1); }

__attribute__((noinline)) void switch_context(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void fail(const char* message, Site site) {
  std::snprintf(fault, sizeof fault, "%s(%d): %s (block %u, %u, %u; thread %u)", site.file,
                site.line, message, block_index.x, block_index.y, block_index.z, thread_index.x);
  jump(main_context);
}

inline void become(Thread* thread) {
  if (!current || thread->block != current->block) {
    block_index.x = cluster.first_block + thread->block->rank;
    thread->block->has_started = true;
    swap_in_shared_variables(*thread->block);
  }
  current = thread;
  thread_index.x = thread->index;
}

// `land` will run in the name of the current thread.
template <typename Land>
void defer(Land land) {
  struct Deferred : Transfer {
    Land function;
    explicit Deferred(Land function) : function(function) {}
    void land() override { function(); }
  };
  transfers.push_back(new Deferred(land));
}

void land_a_transfer() {
  const auto chosen = cluster.reversed ? transfers.end() - 1 : transfers.begin();
  Transfer* transfer = *chosen;
  transfers.erase(chosen);
  become(transfer->issuer);
  transfer->land();
  delete transfer;
}

[[noreturn]] void report_deadlock() {
  Thread** stuck = threads.data();
  while (!(*stuck)->running) ++stuck;
  become(*stuck);
  fail("deadlock: what this waits for never comes", current->waiting_at);
}

void** next_context() {
  while (ready.empty() && !transfers.empty()) land_a_transfer();
  if (ready.empty() && cluster.running > 0) report_deadlock();
  if (ready.empty()) return main_context;
  become(ready.back());
  ready.pop_back();
  return current->continuation;
}

// Until something puts this thread among the ready ones.
void suspend(Site site) {
  Thread& self = *current;
  self.waiting_at = site;
  self.continuation = self.resume;
  switch_context(self.resume, next_context());
}

void wait_among(Threads& waiting, Site site) {
  waiting.push_back(current);
  suspend(site);
}

void wake(Threads& waiting) {
  for (; !waiting.empty(); waiting.pop_back()) ready.push_back(waiting.back());
}

// As on a GPU, nobody waits for a thread that has ended.
void end_thread() {
  Thread& self = *current;
  if (!self.stores.is_idle()) {
    fail("the thread ends without waiting for this store",
         self.stores[self.stores.started() - 1].site);
  }
  if (Groups<Product>& products = self.warp->products; !products.is_idle()) {
    fail("the thread ends without waiting for this wgmma", products[products.started() - 1].site);
  }
  self.running = false;
  --cluster.running;
  if (--self.block->running == 0) end_shared_memory(*self.block);
  leave_warp(self);
  leave_barriers(self);
}

[[noreturn]] __attribute__((noinline)) void run_current_thread() {
  request->run_thread(params);
  end_thread();
  jump(next_context());
}

void fiber_main() {
  if (!__builtin_setjmp(threads.back()->start)) jump(main_context);
  run_current_thread();
}

__attribute__((noinline)) bool create_fiber() {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (stack == MAP_FAILED) return false;
  threads.push_back(new Thread());
  threads.back()->stack = {uintptr_t(stack), uintptr_t(stack) + STACK_BYTES};
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = STACK_BYTES - threads.size() % 64 * 320;  // spreads over cache sets
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(main_context)) setcontext(&context);
  return true;
}

}  // namespace simulator
