// Host versions of kernels_cu/common/ptx/system.cuh. The other side is another process.
#pragma once

#include "common/types.cuh"

extern "C" int clock_gettime(int clock, void* time);
extern "C" int usleep(unsigned microseconds);

inline void store_release(uint64_t* address, uint64_t word, CALL_SITE) {
  simulator::check_access(address, sizeof word, sizeof word, site);
  __atomic_store_n(address, word, __ATOMIC_RELEASE);
}

inline uint64_t load_acquire(const uint64_t* address, CALL_SITE) {
  simulator::check_access(address, sizeof *address, sizeof *address, site);
  return __atomic_load_n(address, __ATOMIC_ACQUIRE);
}

inline uint64_t clock_ns() {
  constexpr int MONOTONIC = 1;
  struct {
    long seconds, nanoseconds;
  } time;
  clock_gettime(MONOTONIC, &time);
  return time.seconds * 1000000000ull + time.nanoseconds;
}

inline void pause_briefly() { usleep(100); }
