// The state of the simulated machine: one cluster of blocks, whose threads are fibers.
// programs.py builds the files of this folder as one, in an order in which each knows those before.

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <vector>

namespace simulator {

constexpr int MAX_THREADS = 1024;
constexpr int MAX_CLUSTER = 16;
constexpr int MAX_PARAMS_BYTES = 4096;
constexpr int NAMED_BARRIERS = 16;
constexpr int MAX_SHARED_BYTES = 228 * 1024;
constexpr unsigned char POISON = 0xFF;  // NaN in every float type

struct Span {
  uintptr_t begin, end;

  bool holds(const void* pointer, size_t bytes) const {
    return uintptr_t(pointer) >= begin && uintptr_t(pointer) + bytes <= end;
  }
};

// As in backend.py.
struct LaunchRequest {
  void (*run_thread)(const void* params);
  const void* params;
  int params_bytes;
  dim3 grid;
  int threads;
  int cluster;
  int dynamic_shared_bytes;
  int shared_bytes_limit;
  bool has_tma, has_clusters, has_wgmma;
  bool reversed;
  int num_spans;
  const Span* spans;
};

// Asynchronous work that is committed in groups, and done only when its group is waited for.
template <typename Work>
class Groups {
 public:
  Work& add() { return works.emplace_back(); }
  Work& operator[](size_t number) { return works[number - forgotten]; }
  size_t started() const { return forgotten + works.size(); }
  bool is_idle() const { return finished == started(); }
  void commit() { group_ends.push_back(started()); }

  // Gives `finish` the works up to that number which are still pending, as a range.
  template <typename Finish>
  void finish_first(size_t count, Finish finish) {
    if (count <= finished) return;
    finish(works.data() + (finished - forgotten), works.data() + (count - forgotten));
    finished = count;
    if (2 * (finished - forgotten) < works.size()) return;
    works.erase(works.begin(), works.begin() + (finished - forgotten));
    forgotten = finished;
  }

  template <typename Finish>
  void wait(size_t groups_left_pending, Finish finish) {
    if (group_ends.size() <= groups_left_pending) return;
    finish_first(group_ends.end()[-1 - groups_left_pending], finish);
    group_ends.erase(group_ends.begin(), group_ends.end() - groups_left_pending);
  }

  void clear() {
    works.clear();
    group_ends.clear();
    forgotten = finished = 0;
  }

 private:
  std::vector<Work> works;
  std::vector<size_t> group_ends;
  size_t forgotten = 0, finished = 0;
};

struct Copy {
  void* destination;
  const void* source;
  int bytes, source_bytes;
};

struct Box {
  TensorLayout map;
  int at[MAX_AXES];  // from the last axis to the first
  SharedAddress shared;
};

struct BoxStore {
  Box box;
  AddPair add;
  Site site;
};

// A warp's 16 rows of a wgmma, with its operands as they were when it started.
struct Product {
  static constexpr int ROWS = 16, MAX_COLUMNS = 256, DEPTH_WORDS = 8;

  Product() {}  // leaves the arrays as they are

  Wgmma wgmma;
  Site site;
  bool is_a_in_registers;
  void* sums[LANES];
  uint32_t a[DEPTH_WORDS][ROWS];
  uint32_t b[MAX_COLUMNS * DEPTH_WORDS];
};

struct Thread;
using Threads = std::vector<Thread*>;

// Gets one pointer per lane, null for lanes that do not take part.
using WarpFunction = void (*)(void* const* operands);

struct Warp {
  Thread* lanes[LANES];
  unsigned running, arrived;
  unsigned masks[LANES];
  WarpFunction functions[LANES];
  void* operands[LANES];
  Groups<Product> products;
};

struct NamedBarrier {
  int expected;
  int passed;  // threads that arrived and went on
  Threads waiting;
};

struct Block {
  alignas(1024) char shared[MAX_SHARED_BYTES];  // __shared__ variables, then the dynamic part
  unsigned rank;
  bool has_started;
  int running;
  int spare_registers;
  Warp warps[MAX_THREADS / LANES];
  NamedBarrier barriers[NAMED_BARRIERS];
  Threads waiting_for_mbarriers, waiting_for_registers;
};

struct Cluster {
  Block blocks[MAX_CLUSTER];
  unsigned first_block;
  bool reversed;
  int running;
  int arrived, phase;  // of its barrier
  Threads waiting;
};

using Context = void* [5];  // what __builtin_setjmp saves

struct Thread {
  Context start, resume;
  void** continuation;
  Span stack;

  Block* block;
  Warp* warp;
  unsigned index;  // in its block
  bool running;
  Site waiting_at;
  SharedAddress awaited_mbarrier;
  int cluster_phase;  // in which it has arrived at the cluster's barrier, or -1
  int registers;
  size_t products_started;
  Groups<Copy> copies;
  Groups<BoxStore> stores;

  int lane() const { return index % LANES; }
};

const LaunchRequest* request;
alignas(64) char params[MAX_PARAMS_BYTES];
Cluster cluster;
Thread* current;

// Work that no thread waits for directly. It happens only when no thread can run.
struct Transfer {
  Thread* issuer = current;

  virtual ~Transfer() = default;
  virtual void land() = 0;
};

// What must hear of a thread's end, and of a change of blocks.
void leave_warp(Thread& thread);
void leave_barriers(Thread& thread);
void swap_in_shared_variables(Block& block);
void end_shared_memory(Block& block);

}  // namespace simulator
