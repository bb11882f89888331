// `computed_once` for an address in shared memory.
#pragma once

#include "common/ptx/memory.cuh"

// Constants that are added to the result become instructions' offsets, and take no registers. The
// compiler would else fold each into the address in another way.
__device__ inline uint8_t* shared_base(void* pointer) {
  return static_cast<uint8_t*>(__cvta_shared_to_generic(computed_once(shared_address(pointer))));
}
