// The sum over the ranks of a piece that one block handles.
//
// One shot: each rank sends its whole piece to all, and adds. That takes one round.
// Two shots: each rank gets and adds one slice, then sends the sums to all. That takes two rounds
// and less traffic. Both give the same bits.
//
// Constants: VECTOR (elements per load), TWO_SHOTS, and those of lane.cuh.
#pragma once

#include "comm/lane.cuh"

// Calls `write(i, sums)` for each vector of the first `count` elements of the boxes.
template <typename Element, typename Write>
__device__ void sum_boxes(Boxes boxes, int count, Write write) {
  for (int i = threadIdx.x * VECTOR; i < count; i += THREADS * VECTOR) {
    write(i, sum_of_boxes<VECTOR, Element>(boxes, i * sizeof(Element), [](int) { return true; }));
  }
}

// Rank r gets `count` elements from `x + r * stride`.
template <typename Element>
__device__ Boxes send_to_all(Lane& lane, const Element* x, int64_t stride, int count) {
  for_each_rank([&](int rank, Team team) {
    copy_elements<VECTOR>(lane.outbox<Element>(rank), x + rank * stride, count, team);
  });
  return lane.exchange();
}

template <typename Element>
__device__ void store_sums(Element* y, Boxes boxes, int count) {
  sum_boxes<Element>(boxes, count, [=](int i, const auto& sums) { store(y + i, sums); });
}

template <typename Element>
__device__ void all_reduce_in_two_shots(Lane& lane, const Element* x, Element* y, int count) {
  constexpr int GRAIN = 16 / sizeof(Element);  // whatever VECTOR is, which may differ by rank
  const int slice = ceil_div(count, RANKS * GRAIN) * GRAIN;
  const auto size_at = [=](int rank) { return min(count - rank * slice, slice); };

  for_each_rank([&](int rank, Team team) {
    copy_elements<VECTOR>(lane.outbox<Element>(rank), x + rank * slice, size_at(rank), team);
  });
  sum_boxes<Element>(lane.exchange(), size_at(lane.rank()), [&](int i, const auto& sums) {
#pragma unroll
    for (int rank = 0; rank < RANKS; ++rank) store(lane.outbox<Element>(rank) + i, sums);
  });
  const Boxes sums = lane.exchange();
  for_each_rank([&](int rank, Team team) {
    copy_elements<VECTOR>(y + rank * slice, sums.of<const Element>(rank), size_at(rank), team);
  });
}

// A piece fills at most one box, or with TWO_SHOTS one per rank.
template <typename Element>
__device__ void all_reduce(Lane& lane, const Element* x, Element* y, int count) {
  if constexpr (TWO_SHOTS) {
    all_reduce_in_two_shots(lane, x, y, count);
  } else {
    store_sums(y, send_to_all(lane, x, 0, count), count);
  }
}
