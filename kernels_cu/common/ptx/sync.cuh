// Ordering between kernels (programmatic dependent launch, PDL), and named barriers in a block.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#parallel-synchronization-and-communication-instructions-griddepcontrol
#pragma once

// A kernel whose own file calls this may start while the one before it still runs. Every thread
// must call it before it reads or writes global memory, and before it returns: the next kernel
// waits only for this one, and counts on this one's having waited.
__device__ inline void wait_for_prior_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this or ended, the next kernel's blocks may take up free SMs.
__device__ inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A barrier for so many threads, in whole warps. `id` is 0 to 15; __syncthreads uses 0.
__device__ inline void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts towards a barrier_sync of other warps, without waiting. `threads` counts both sides.
__device__ inline void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
