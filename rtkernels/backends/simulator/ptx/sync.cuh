// Host versions of kernels_cu/common/ptx/sync.cuh. Kernels never overlap here.
#pragma once

inline void wait_for_prior_kernel() {}

inline void release_next_kernel() {}

inline void barrier_sync(int id, int threads, CALL_SITE) { simulator::barrier(id, threads, site); }

inline void barrier_arrive(int id, int threads) { simulator::arrive(id, threads); }
