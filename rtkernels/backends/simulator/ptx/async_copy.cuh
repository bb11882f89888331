// Host versions of kernels_cu/common/ptx/async_copy.cuh. A copy happens when it is waited for.
#pragma once

#include "common/ptx/memory.cuh"

template <int BYTES = 16>
void cp_async(void* shared, const void* global, bool in_bounds = true, CALL_SITE) {
  simulator::start_copy(shared, global, BYTES, in_bounds ? BYTES : 0, site);
}

inline void cp_async_streaming(void* shared, const void* global, bool in_bounds, CALL_SITE) {
  cp_async(shared, global, in_bounds, site);
}

inline void cp_async_commit() { simulator::commit_copies(); }

template <int PENDING>
void cp_async_wait() {
  simulator::wait_for_copies(PENDING);
}
