// What a simulated kernel can ask of the scheduler. Like all that kernels are built with, this
// includes no standard header, which keeps a build to a fraction of a second.

#define SIMULATOR_EXPORT __attribute__((visibility("default")))

struct dim3 {
  unsigned x, y, z;
};

#pragma GCC visibility push(default)
namespace simulator {

constexpr int LANES = 32;
constexpr int SHARED_BYTES = 99 * 1024;

// Where in the kernel's source a call stands, for error messages.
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

// Waits until `count` threads (0: all that are still running) have reached barrier `id`.
void barrier(int id, int count, Site site);

// Counts towards that barrier without waiting.
void arrive(int id, int count);

// Gets one pointer per lane, null for lanes that do not take part.
using WarpFunction = void (*)(void* const* operands);

// Waits for the lanes in `mask`; the last to arrive runs `function` once for them all.
void warp_collective(unsigned mask, WarpFunction function, void* operand, Site site);

// The block's shared memory. It starts as NaNs.
void* shared_memory(int bytes);

// Fails unless the access is aligned and lies in one of the launch's arrays, in shared memory or
// in the thread's own variables.
void check_access(const void* address, int bytes, int alignment, Site site);

// A copy that happens only when its group is waited for. Bytes past `source_bytes` become zero.
void defer_copy(void* destination, const void* source, int bytes, int source_bytes);
void commit_copies();
void wait_copies(int groups_left_pending);

}  // namespace simulator
#pragma GCC visibility pop
