// y = scale * H x for each run of SIZE columns, where H[i, j] = (-1)^popcount(i & j).
//
// One butterfly per bit of the column, in float. From the lowest up, a column's bits number the
// element of a vector, the lane, the warp and the thread's vector, so a butterfly's partner is in a
// register, a shuffle away, in shared memory, and in a register again. A tile holds whole runs.
// Memory bounds the speed.
//
// Constants: T (element type), SIZE, and those of the included files.

#include "common/ptx/sync.cuh"
#include "common/row_output.cuh"

static_assert(TILE % SIZE == 0);

struct Params {
  Rows<const T> x;
  TileGrid grid;
  float scale;
  Output output;
};

struct Shared {
  float exchange[2][VECTOR][THREADS];  // used in turns, so that one barrier an exchange is enough
};

__device__ void butterfly(float& low, float& high) {
  const float sum = low + high;
  high = low - high;
  low = sum;
}

__device__ void mix_elements(Vector<float, VECTOR>& values) {
#pragma unroll
  for (int distance = 1; distance < VECTOR && distance < SIZE; distance *= 2) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      if (!(i & distance)) butterfly(values[i], values[i + distance]);
    }
  }
}

__device__ void mix_threads(Vector<float, VECTOR>& values, int& turn) {
#pragma unroll
  for (int distance = 1; distance < ROW_THREADS && distance * VECTOR < SIZE; distance *= 2) {
    const float sign = threadIdx.x & distance ? -1.0f : 1.0f;
    const bool crosses_warps = distance >= WARP_SIZE;
    auto& exchange = shared_memory<Shared>().exchange[turn];
    if (crosses_warps) {
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) exchange[i][threadIdx.x] = values[i];
      __syncthreads();
      turn ^= 1;
    }
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const float partner = crosses_warps ? exchange[i][threadIdx.x ^ distance]
                                          : __shfl_xor_sync(FULL_WARP, values[i], distance);
      values[i] = fmaf(sign, values[i], partner);
    }
  }
}

__device__ void mix_vectors(Tile<float>& tile) {
#pragma unroll
  for (int distance = 1; distance * ROW_THREADS * VECTOR < SIZE; distance *= 2) {
#pragma unroll
    for (int v = 0; v < THREAD_VECTORS; ++v) {
      if (v & distance) continue;
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) butterfly(tile.vectors[v][i], tile.vectors[v + distance][i]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    hadamard_transform(const __grid_constant__ Params p) {
  const Place place = p.grid.locate();
  release_next_kernel();
  wait_for_prior_kernel();

  Tile<T> tile = load_tile(place.index.in(p.x), place.columns);
  Tile<float> sums;
  int turn = 0;
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
    sums.vectors[v] = to_floats(tile.vectors[v]);
    mix_elements(sums.vectors[v]);
    mix_threads(sums.vectors[v], turn);
  }
  mix_vectors(sums);
#pragma unroll
  for (int v = 0; v < THREAD_VECTORS; ++v) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) sums.vectors[v][i] *= p.scale;
    tile.vectors[v] = from_floats<T>(sums.vectors[v]);
  }
  p.output.write(place, tile);
}
