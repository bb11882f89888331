// What a simulated kernel can ask of the machine, which machine/ implements. Like all that kernels
// are built with, this includes no standard header, which keeps a build short.

#define SIMULATOR_EXPORT __attribute__((visibility("default")))

// The last parameter of a wrapper whose faults name the line that called it.
#define CALL_SITE simulator::Site site = simulator::Site::here()

struct dim3 {
  unsigned x, y, z;
};

#pragma GCC visibility push(default)
namespace simulator {

constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFF;

struct Site {
  const char* file;
  int line;

  static constexpr Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

extern dim3 thread_index, block_index, block_size, grid_size;

// Ends the launch; Python raises the message as a DeviceError.
[[noreturn]] void fail(const char* message, Site site);

// ---- memory.cpp

// The block's dynamic shared memory. It starts as NaNs, as do __shared__ variables.
void* shared_memory(int bytes, Site site);

// Fails unless the access is aligned and lies in one of the launch's arrays, in shared memory or
// in the kernel's own variables.
void check_access(const void* pointer, int bytes, int alignment, Site site);

// A place in the shared memory of any block of the cluster, laid out as on a GPU.
using SharedAddress = unsigned;

SharedAddress address_of(const void* pointer, Site site);
SharedAddress address_in_block(SharedAddress address, unsigned rank, Site site);
void* shared_pointer(SharedAddress address);

// ---- barriers.cpp

// Waits until `count` threads (0: all that are still running) have reached barrier `id`.
void barrier(int id, int count, Site site);

// Counts towards that barrier without waiting.
void arrive(int id, int count);

unsigned cluster_rank();
void arrive_in_cluster(Site site);
void wait_for_cluster(Site site);

// Waits until the block has so many registers to spare for this thread.
void set_registers(int count, Site site);

// ---- warps.cpp. Each waits for the lanes in `mask`.

enum class Fold { ballot, match, add, min, max };

void sync_warp(unsigned mask, Site site);
unsigned fold(Fold how, unsigned mask, unsigned value, Site site);

// A lane whose source lies outside its group of `width` keeps its own value.
unsigned long long shuffle(unsigned mask, unsigned long long value, int source, int width,
                           Site site);

void load_matrices(unsigned* fragments, const void* row, int count, bool transposed, Site site);
void store_matrices(void* row, const unsigned* fragments, int count, bool transposed, Site site);

// ---- mbarriers.cpp

void init_mbarrier(SharedAddress barrier, int arrivals, Site site);
void arrive_at_mbarrier(SharedAddress barrier, int expected_bytes, Site site);
void wait_for_mbarrier(SharedAddress barrier, int parity, Site site);

// ---- copies.cpp. A copy fills its target with NaNs at once, and lands as late as it may.

// Bytes past `source_bytes` become zero.
void start_copy(void* destination, const void* source, int bytes, int source_bytes, Site site);
void commit_copies();
void wait_for_copies(int groups_left_pending);
void arrive_after_copies(SharedAddress barrier, bool is_expected, Site site);

void store_async(SharedAddress to, const void* word, int bytes, SharedAddress barrier, Site site);

// ---- tma.cpp

constexpr int MAX_AXES = 5;

// As tensor_map.py packs it. Axes run from the last to the first.
struct TensorLayout {
  char* data;
  long long stride_bytes[MAX_AXES];
  unsigned shape[MAX_AXES];
  int box[MAX_AXES];
  int axes;
  int swizzle_bytes;
  bool is_float16, is_bfloat16;
};

// `at` is in the array's own order of axes.
struct Corner {
  const TensorLayout& map;
  const int* at;
  int axes;
};

void load_box(SharedAddress to, Corner from, SharedAddress barrier, Site site);
void load_bulk(SharedAddress to, const void* from, int bytes, SharedAddress barrier, Site site);

// With `add`, each 32 bits of the array become add(what they were, the box's).
using AddPair = unsigned (*)(unsigned, unsigned);
void store_box(Corner to, SharedAddress from, AddPair add, Site site);
void commit_stores();
void wait_for_stores(int groups_left_pending);

// ---- tensor_cores.cpp

enum class Element { float16, bfloat16, e4m3, e5m2, int8, uint8 };

void mma(Element element, void* sums, const unsigned* a, unsigned b_low, unsigned b_high,
         Site site);

struct Wgmma {
  Element a_element, b_element;
  int columns;
  bool is_b_transposed;
  bool accumulates;
  unsigned long long a_descriptor, b_descriptor;
};

// Without `a_registers`, A lies where its descriptor says.
void start_wgmma(const Wgmma& wgmma, void* sums, const unsigned* a_registers, Site site);
void commit_wgmmas(Site site);
void wait_for_wgmmas(int groups_left_pending, Site site);

}  // namespace simulator
#pragma GCC visibility pop
