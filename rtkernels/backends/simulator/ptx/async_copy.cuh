// Host versions of kernels_cu/common/ptx/async_copy.cuh. A copy happens when it is waited for.
#pragma once

#include "common/ptx/memory.cuh"

template <int BYTES = 16>
void cp_async(void* shared, const void* global, bool in_bounds = true,
              simulator::Site site = simulator::Site::here()) {
  simulator::check_access(shared, BYTES, BYTES, site);
  if (in_bounds) simulator::check_access(global, BYTES, BYTES, site);
  simulator::defer_copy(shared, global, BYTES, in_bounds ? BYTES : 0);
}

inline void cp_async_streaming(void* shared, const void* global, bool in_bounds,
                               simulator::Site site = simulator::Site::here()) {
  cp_async(shared, global, in_bounds, site);
}

inline void cp_async_commit() { simulator::commit_copies(); }

template <int PENDING>
void cp_async_wait() {
  simulator::wait_copies(PENDING);
}
