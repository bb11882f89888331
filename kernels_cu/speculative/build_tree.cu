// From the parents of a draft tree's nodes: their mask of ancestors, positions and links. One block
// takes a request, and a thread a node; latency bounds it.
//
// Constants: MASK_FORMAT, MAX_NODES.

#include "common/limits.cuh"
#include "common/ptx/sync.cuh"
#include "common/reduce.cuh"
#include "common/table.cuh"

struct Params {
  Table parents;   // [batch, num_parents]
  Table selected;  // [batch, nodes - 1]
  Integers seq_lens;
  Rows<uint8_t> mask;
  Table positions;  // [batch, nodes], like the links
  Table first_child;
  Table next_sibling;
  int64_t mask_columns;
  int nodes;
  int num_parents;
  int top_k;
};

struct Shared {
  int parents[MAX_NODES];  // -1 for none
  int64_t warp_sums[THREADS / WARP_SIZE];
};

__device__ int parent_of(const Params& p, int request, int node) {
  if (node == 0) return -1;
  if (!p.selected) return p.parents.index_below(p.nodes, request, node);

  // EAGLE's lists: a candidate's group names its parent, which some other node has selected.
  const int64_t candidate = p.selected(request, node - 1);
  if (candidate < 0) return -1;
  const int64_t group = candidate / p.top_k;
  if (group == 0) return 0;
  if (group >= p.num_parents) return -1;
  const int64_t parent = p.parents(request, group);
  int found = -1;
#pragma unroll 8
  for (int other = p.nodes - 1; other > 0; --other) {
    if (p.selected(request, other - 1) == parent) found = other;
  }
  return found;
}

// -1 if the node's ancestors do not lead to the root.
__device__ int depth_of(const int* parents, int nodes, int node) {
  for (int depth = 0; node >= 0 && depth < nodes; ++depth, node = parents[node]) {
    if (node == 0) return depth;
  }
  return -1;
}

// The first node after `node` that has this parent, or -1.
__device__ int next_with_parent(const int* parents, int nodes, int node, int parent) {
  while (++node < nodes) {
    if (parents[node] == parent) return node;
  }
  return -1;
}

// Bounded, so that no sum of lengths overflows.
__device__ int64_t context_of(const Params& p, int request) {
  return max(min(p.seq_lens[request], int64_t(MAX_INT32)), int64_t(0));
}

// Where a request's rows start in a ragged mask, in units of `nodes` entries.
__device__ int64_t ragged_start(const Params& p, int request) {
  int64_t sum = 0;
  for (int i = threadIdx.x; i < request; i += THREADS) sum += context_of(p, i) + p.nodes;
  return reduce_row<THREADS>(sum, Sum{}, shared_memory<Shared>().warp_sums);
}

// Marks the node and the `depth` above it, in a row of so many bytes.
__device__ void write_mask(uint8_t* row, int bytes, const int* parents, int node, int depth) {
  constexpr int BYTE_NODES = MASK_FORMAT == MaskFormat::packed ? 8 : 1;
  for (int i = 0; i < bytes; ++i) store_word(row + i, uint8_t(0));
  for (; depth >= 0; --depth, node = parents[node]) {
    uint8_t* byte = row + node / BYTE_NODES;
    store_word(byte, uint8_t(load_word<uint8_t>(byte) | 1 << node % BYTE_NODES));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) build_tree(const __grid_constant__ Params p) {
  constexpr bool IS_RAGGED = MASK_FORMAT == MaskFormat::ragged;
  int* parents = shared_memory<Shared>().parents;
  const int request = blockIdx.x, nodes = p.nodes;
  release_next_kernel();
  wait_for_prior_kernel();

  const int64_t context = context_of(p, request), start = IS_RAGGED ? ragged_start(p, request) : 0;
  for (int node = threadIdx.x; node < nodes; node += THREADS) {
    parents[node] = parent_of(p, request, node);
  }
  __syncthreads();
  for (int node = threadIdx.x; node < nodes; node += THREADS) {
    const int true_depth = depth_of(parents, nodes, node), depth = max(true_depth, 0);
    const bool is_padding = true_depth < 0;
    const int child = is_padding ? -1 : next_with_parent(parents, nodes, 0, node);
    const int sibling = depth == 0 ? -1 : next_with_parent(parents, nodes, node, parents[node]);
    p.positions.set(request, node, context + depth);
    p.first_child.set(request, node, child);
    p.next_sibling.set(request, node, sibling);
    if constexpr (IS_RAGGED) {
      const int64_t first = start * nodes + node * (context + nodes) + context;
      if (start <= p.mask_columns && first + nodes <= p.mask_columns) {
        write_mask(p.mask.data + first, nodes, parents, node, depth);
      }
    } else {
      write_mask(p.mask.row(int64_t(request) * nodes + node), p.mask_columns, parents, node, depth);
    }
  }
}
