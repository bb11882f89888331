// Shared memory, its addresses, and the check of every access.
//
// A kernel's __shared__ variables are its library's thread-local storage, which tells them from
// all else. They hold the values of the block that runs; the other blocks' wait in Block::shared.

#include <dlfcn.h>
#include <link.h>

extern "C" void* __tls_get_addr(const size_t module_and_offset[2]);

namespace simulator {

constexpr int RANK_SHIFT = 24;
constexpr unsigned FIRST_ADDRESS = 1024;  // a GPU keeps what lies below for itself
constexpr unsigned DYNAMIC_ALIGNMENT = 1024;

struct SharedVariables {
  char* start;
  unsigned bytes;
  Block* owner;
} variables;

unsigned dynamic_offset() {
  return (variables.bytes + DYNAMIC_ALIGNMENT - 1) / DYNAMIC_ALIGNMENT * DYNAMIC_ALIGNMENT;
}

unsigned shared_bytes() { return dynamic_offset() + request->dynamic_shared_bytes; }

void find_shared_variables() {
  variables = {};
  const auto visit = [](dl_phdr_info* library, size_t, void*) -> int {
    if (!library->dlpi_tls_modid) return false;
    bool is_kernel = false;
    unsigned bytes = 0;
    for (int i = 0; i < library->dlpi_phnum; ++i) {
      const auto& segment = library->dlpi_phdr[i];
      const uintptr_t begin = library->dlpi_addr + segment.p_vaddr;
      if (segment.p_type == PT_TLS) bytes = segment.p_memsz;
      if (segment.p_type != PT_LOAD) continue;
      is_kernel |= Span{begin, begin + segment.p_memsz}.holds((void*)request->run_thread, 1);
    }
    const size_t first_byte[] = {library->dlpi_tls_modid, 0};
    if (is_kernel) variables = {static_cast<char*>(__tls_get_addr(first_byte)), bytes};
    return is_kernel;
  };
  dl_iterate_phdr(visit, nullptr);
}

void swap_in_shared_variables(Block& block) {
  if (variables.bytes == 0) return;
  if (variables.owner) std::memcpy(variables.owner->shared, variables.start, variables.bytes);
  std::memcpy(variables.start, block.shared, variables.bytes);
  variables.owner = &block;
}

void start_shared_memory(Block& block) {
  std::memset(block.shared, POISON, shared_bytes());
  variables.owner = nullptr;
}

// For the other blocks, which may still hold plain pointers into it.
void end_shared_memory(Block& block) {
  if (request->cluster > 1) start_shared_memory(block);
}

void* shared_memory(int bytes, Site site) {
  if (bytes > request->dynamic_shared_bytes) fail("this is larger than `struct Shared`", site);
  return current->block->shared + dynamic_offset();
}

Block& block_of(SharedAddress address) { return cluster.blocks[address >> RANK_SHIFT]; }

unsigned offset_of(SharedAddress address) { return address % (1 << RANK_SHIFT) - FIRST_ADDRESS; }

// Zero if the pointer is not into shared memory.
SharedAddress find_shared_address(const void* pointer) {
  const auto address = [](unsigned rank, size_t offset) {
    return rank << RANK_SHIFT | (FIRST_ADDRESS + offset);
  };
  const size_t among_variables = uintptr_t(pointer) - uintptr_t(variables.start);
  if (among_variables < variables.bytes) return address(current->block->rank, among_variables);
  const size_t among_blocks = uintptr_t(pointer) - uintptr_t(cluster.blocks[0].shared);
  if (among_blocks >= request->cluster * sizeof(Block)) return 0;
  return address(among_blocks / sizeof(Block), among_blocks % sizeof(Block));
}

SharedAddress address_of(const void* pointer, Site site) {
  const SharedAddress address = find_shared_address(pointer);
  if (!address) fail("address outside shared memory", site);
  return address;
}

SharedAddress address_in_block(SharedAddress address, unsigned rank, Site site) {
  if (rank >= request->cluster) fail("the cluster has no block of this rank", site);
  return rank << RANK_SHIFT | address % (1 << RANK_SHIFT);
}

void* shared_pointer(SharedAddress address) {
  const unsigned offset = offset_of(address);
  const bool is_swapped_in = offset < variables.bytes && &block_of(address) == variables.owner;
  return (is_swapped_in ? variables.start : block_of(address).shared) + offset;
}

char* checked_shared(SharedAddress address, unsigned bytes, unsigned alignment, Site site) {
  if (address & (alignment - 1)) fail("misaligned address", site);
  if (address >> RANK_SHIFT >= request->cluster ||
      uint64_t(offset_of(address)) + bytes > shared_bytes()) {
    fail("address outside shared memory", site);
  }
  const Block& block = block_of(address);
  if (!block.has_started) fail("access to a block that may not have started", site);
  if (!block.running) fail("access to a block that has ended", site);
  return static_cast<char*>(shared_pointer(address));
}

void check_access(const void* pointer, int bytes, int alignment, Site site) {
  if (uintptr_t(pointer) & (alignment - 1)) fail("misaligned address", site);
  if (const SharedAddress address = find_shared_address(pointer)) {
    checked_shared(address, bytes, alignment, site);
    return;
  }
  for (int i = 0; i < request->num_spans; ++i) {
    if (request->spans[i].holds(pointer, bytes)) return;
  }
  if (current->stack.holds(pointer, bytes)) return;
  Dl_info static_variable;
  if (!dladdr(pointer, &static_variable)) fail("address outside every array", site);
}

// TMA and wgmma permute the 16-byte chunks of a row by the bits of its address.
inline SharedAddress swizzled(SharedAddress address, unsigned swizzle_bytes) {
  return swizzle_bytes ? address ^ (address >> 3 & (swizzle_bytes - 16)) : address;
}

}  // namespace simulator
