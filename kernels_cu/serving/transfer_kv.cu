// dst[layer, dst_pages[i]] = src[layer, src_pages[i]], as bytes. Either pool may be pinned host
// memory, and then the link to the host bounds the speed.
//
// Pages are cut into chunks, which the warps take in turn, so a few blocks can do any job.
//
// Constants: VECTOR (bytes per load), DEPTH (loads per thread and chunk).

#include "common/arrays.cuh"
#include "common/ptx/sync.cuh"
#include "common/team_copy.cuh"

constexpr int CHUNK_BYTES = WARP_SIZE * DEPTH * VECTOR;
constexpr int WARPS = THREADS / WARP_SIZE;

struct Pool {
  uint8_t* data;
  const uint64_t* layer_addresses;  // in place of data and layer_stride, if data is null
  int64_t layer_stride;             // bytes
  int64_t page_stride;
  int64_t num_pages;
  Integers pages;

  // Null for a page that the pool does not have.
  __device__ uint8_t* page(int64_t layer, int64_t entry) const {
    const int64_t page = pages[entry];
    if (page < 0 || page >= num_pages) return nullptr;
    if (data != nullptr) return data + layer * layer_stride + page * page_stride;
    return reinterpret_cast<uint8_t*>(load_word<uint64_t>(layer_addresses + layer)) +
           page * page_stride;
  }
};

struct Params {
  Pool src;
  Pool dst;
  Integers first_layer;
  int64_t pool_layers;
  int64_t num_chunks;
  int64_t page_bytes;
  int page_chunks;
  int copied_layers;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    transfer_kv(const __grid_constant__ Params p) {
  wait_for_prior_kernel();
  const int64_t first_layer = p.first_layer[0];
  if (first_layer < 0 || first_layer >= p.pool_layers) return;

  const Team warp = {int(threadIdx.x % WARP_SIZE), WARP_SIZE};
  const int64_t first_chunk = int64_t(blockIdx.x) * WARPS + threadIdx.x / WARP_SIZE;
  for (int64_t chunk = first_chunk; chunk < p.num_chunks; chunk += gridDim.x * WARPS) {
    const int64_t page = chunk / p.page_chunks;
    const int64_t entry = page / p.copied_layers, layer = first_layer + page % p.copied_layers;
    const uint8_t* from = p.src.page(layer, entry);
    uint8_t* to = p.dst.page(layer, entry);
    if (from == nullptr || to == nullptr) continue;
    const int64_t start = chunk % p.page_chunks * CHUNK_BYTES;
    const int count = min(p.page_bytes - start, int64_t(CHUNK_BYTES));
    copy_elements<VECTOR, DEPTH>(to + start, from + start, count, warp);
  }
}
