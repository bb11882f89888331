// A thread's place in its warp.
#pragma once

__device__ inline int lane_index() { return threadIdx.x % WARP_SIZE; }
