// How block b of one rank exchanges data with block b of the others: through lane b of the
// workspaces, which every rank has mapped.
//
// In a round, a block writes a box in each rank's workspace, raises a flag beside it, waits for
// its own flags, and reads its own boxes. Even and odd rounds have separate boxes, so one wait per
// round is enough: a rank that has raised its flag has finished reading the round before. Rounds
// are counted in the workspace, so a captured graph can be replayed.
//
// A lane whose wait fails is broken for good. It tells the host why, never waits or writes to
// another rank again, and reads NaNs.
//
// Constants: RANKS, LANES, BOX_BYTES, HEADER_BYTES.
#pragma once

#include "common/ptx/system.cuh"
#include "common/team_copy.cuh"

constexpr int MAX_PEERS = 8;
constexpr int64_t SPIN_NS = 50000;  // of a wait, before it starts to pause and watch for failure

// As in rtkernels/comm/group.py.
enum Failure : uint64_t { NONE, TIMED_OUT, MISMATCHED };

struct Peers {
  uint8_t* workspaces[8];
  uint64_t* verdict;  // in host memory: the failure, and above it the rank that caused it
  int64_t timeout_ns;
  uint32_t signature;  // of the call, which all ranks must make alike
  int rank;
};

struct alignas(256) LaneHeader {
  uint64_t flags[2][MAX_PEERS];  // the round, and above it the sender's signature
  uint32_t round;
  uint32_t is_broken;
};

struct WorkspaceHeader {
  LaneHeader lanes[LANES];
  uint64_t has_failed;
};
static_assert(sizeof(WorkspaceHeader) <= HEADER_BYTES);

// A box from each rank.
struct Boxes {
  uint8_t* first;
  int64_t stride;

  template <typename Element>
  __device__ Element* of(int rank, int offset = 0) const {
    return reinterpret_cast<Element*>(first + rank * stride + offset);
  }
};

// Calls `work(rank, team)` for each rank. The block's warps are divided among them.
template <typename Work>
__device__ void for_each_rank(Work work) {
  constexpr int WARPS = THREADS / WARP_SIZE;
  constexpr int TEAMS = RANKS < WARPS ? RANKS : WARPS;
  constexpr int TEAM_THREADS = WARPS / TEAMS * WARP_SIZE;
  if (threadIdx.x >= TEAMS * TEAM_THREADS) return;
  const Team team = {int(threadIdx.x % TEAM_THREADS), TEAM_THREADS};
  for (int rank = threadIdx.x / TEAM_THREADS; rank < RANKS; rank += TEAMS) work(rank, team);
}

// The sum of N elements from the box of each rank that `has` one. It goes in the order of the
// ranks, so whoever adds them gets the same bits.
template <int N, typename Element, typename Has>
__device__ Vector<Element, N> sum_of_boxes(Boxes boxes, int offset, Has has) {
  Vector<float, N> sums = {};
#pragma unroll MAX_PEERS
  for (int rank = 0; rank < RANKS; ++rank) {
    if (!has(rank)) continue;
    const auto terms = to_floats(load<N>(boxes.of<const Element>(rank, offset)));
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += terms[i];
  }
  return from_floats<Element>(sums);
}

class Lane {
 public:
  __device__ explicit Lane(const Peers& peers)
      : peers(peers),
        round(load_word<uint32_t>(&header_at(peers.rank).round)),
        is_broken(load_word<uint32_t>(&header_at(peers.rank).is_broken)) {}

  __device__ int rank() const { return peers.rank; }

  // Where to put what `rank` is to get from the next exchange.
  template <typename Element>
  __device__ Element* outbox(int rank) const {
    return boxes_at(is_broken ? peers.rank : rank, round + 1).of<Element>(peers.rank);
  }

  // Every thread of the block must call it. The boxes may be read until the next exchange.
  __device__ Boxes exchange() {
    __shared__ bool any_failed;
    ++round;
    __syncthreads();
    if (threadIdx.x < WARP_SIZE) {
      const bool takes_part = threadIdx.x < RANKS && !is_broken;
      if (takes_part) store_release(flag_at(threadIdx.x, peers.rank), flag());
      __syncwarp();
      const bool failed = __any_sync(FULL_WARP, takes_part ? !wait_for(threadIdx.x) : is_broken);
      if (threadIdx.x == 0) {
        any_failed = failed;
        store_word(&header_at(peers.rank).round, round);
        store_word(&header_at(peers.rank).is_broken, uint32_t(failed));
      }
    }
    __syncthreads();
    is_broken = any_failed;
    const Boxes boxes = boxes_at(peers.rank, round);
    if (is_broken) poison(boxes);
    return boxes;
  }

 private:
  __device__ WorkspaceHeader& workspace_at(int rank) const {
    return *reinterpret_cast<WorkspaceHeader*>(peers.workspaces[rank]);
  }

  __device__ LaneHeader& header_at(int rank) const { return workspace_at(rank).lanes[blockIdx.x]; }

  __device__ uint64_t* flag_at(int rank, int sender) const {
    return &header_at(rank).flags[round % 2][sender];
  }

  __device__ uint64_t flag() const { return uint64_t(peers.signature) << 32 | round; }

  __device__ Boxes boxes_at(int rank, uint32_t of_round) const {
    const int set = blockIdx.x * 2 + of_round % 2;
    return {peers.workspaces[rank] + HEADER_BYTES + set * RANKS * BOX_BYTES, BOX_BYTES};
  }

  __device__ bool wait_for(int sender) const {
    const uint64_t start = clock_ns();
    uint64_t seen;
    for (int64_t waited = 0; uint32_t(seen = load_acquire(flag_at(peers.rank, sender))) != round;
         waited = clock_ns() - start) {
      if (waited < SPIN_NS) continue;
      if (load_acquire(&workspace_at(peers.rank).has_failed)) return false;
      if (waited > peers.timeout_ns) return fail(TIMED_OUT, sender);
      pause_briefly();
    }
    return seen == flag() || fail(MISMATCHED, sender);
  }

  __device__ bool fail(Failure failure, int culprit) const {
    store_release(peers.verdict, uint64_t(culprit) << 32 | failure);
    store_release(&workspace_at(peers.rank).has_failed, 1);
    return false;
  }

  __device__ static void poison(Boxes boxes) {
    for (int i = threadIdx.x; i < RANKS * BOX_BYTES / 16; i += THREADS) {
      store_word(boxes.of<uint4>(0) + i, uint4{~0u, ~0u, ~0u, ~0u});
    }
    __syncthreads();
  }

  const Peers& peers;
  uint32_t round;
  bool is_broken;
};
