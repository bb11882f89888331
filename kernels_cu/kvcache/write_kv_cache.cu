// cache[layer, slot / page_size, slot % page_size] = the token's heads, for keys and for values.
//
// The caches are [layers, pages, page_size, kv_heads, head_dim] with any strides. The grid's first
// axis is the token, and each thread copies one vector of its keys and one of its values. Memory
// bounds the speed.
//
// Constants: T (element type), K_DIM, V_DIM (head sizes), VECTOR (elements per load).

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"
#include "common/vector.cuh"

constexpr int HEAD_THREADS = (K_DIM > V_DIM ? K_DIM : V_DIM) / VECTOR;

struct Params {
  Rows<const T> k;
  Rows<const T> v;
  Rows<T> k_cache;
  Rows<T> v_cache;
  Integers slots;
  Integers layer;
  int64_t num_slots;
  int num_layers;
  int page_size;
  int kv_heads;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    write_kv_cache(const __grid_constant__ Params p) {
  const uint32_t token = blockIdx.x;
  const int thread = blockIdx.y * THREADS + threadIdx.x;
  const int head = thread / HEAD_THREADS;
  const int channel = thread % HEAD_THREADS * VECTOR;
  release_next_kernel();
  wait_for_prior_kernel();
  if (head >= p.kv_heads) return;

  // Loaded before the slot is known, to wait for all of them at once.
  Vector<T, VECTOR> keys, values;
  if (channel < K_DIM) keys = load<VECTOR>(p.k.row(token, head) + channel);
  if (channel < V_DIM) values = load<VECTOR>(p.v.row(token, head) + channel);
  const int64_t slot = p.slots[token], layer = p.layer[0];
  if (slot < 0 || slot >= p.num_slots || layer < 0 || layer >= p.num_layers) return;

  const int64_t page = slot / p.page_size, position = slot - page * p.page_size;
  if (channel < K_DIM) store(p.k_cache.row(layer, page, position, head) + channel, keys);
  if (channel < V_DIM) store(p.v_cache.row(layer, page, position, head) + channel, values);
}
