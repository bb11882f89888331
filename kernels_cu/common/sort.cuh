// The one sort: a bitonic network in shared memory.
#pragma once

// How many keys to sort for `count` of them: the next power of two.
__device__ inline int sorted_size(int count) { return 1 << (32 - __clz(max(count - 1, 0))); }

// Puts `size` keys in the order in which each goes `before` the next. All THREADS threads call it
// together, and it starts and ends with a barrier.
template <typename Key, typename Before>
__device__ void sort_keys(Key* keys, int size, Before before) {
  __syncthreads();
  for (int run = 2; run <= size; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
      for (int pair = threadIdx.x; pair < size / 2; pair += THREADS) {
        const int low = 2 * pair - (pair & (distance - 1));
        const Key a = keys[low], b = keys[low + distance];
        const bool is_forwards = (low & run) == 0;
        if (before(b, a) == is_forwards) {
          keys[low] = b;
          keys[low + distance] = a;
        }
      }
      __syncthreads();
    }
  }
}
