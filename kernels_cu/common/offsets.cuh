// Arrays such as `cu_seqlens`, which cut an axis into a span for each request.
#pragma once

#include "common/arrays.cuh"
#include "common/warp.cuh"

// The integers from `begin` up to but not including `end`. Empty unless begin < end.
struct Span {
  int begin;
  int end;

  __device__ int size() const { return max(end - begin, 0); }
  __device__ bool has(int i) const { return begin <= i && i < end; }
  __device__ bool covers(Span other) const { return begin <= other.begin && other.end <= end; }
  __device__ Span operator&(Span other) const {
    return {max(begin, other.begin), min(end, other.end)};
  }

  // One of so many, of which the last are shorter.
  template <int PARTS>
  __device__ Span part(uint32_t index) const {
    const int count = ceil_div(uint32_t(size()), PARTS), first = begin + index * count;
    return Span{first, first + count} & *this;
  }

  // The tiles of TILE that hold any of it.
  template <int TILE>
  __device__ Span tiles() const {
    return begin < end ? Span{int(uint32_t(begin) / TILE), int(ceil_div(uint32_t(end), TILE))}
                       : Span{0, 0};
  }
};

// A field of Params, which ops/common/offsets.py fills.
struct Offsets {
  Integers starts;  // [count + 1]; without an array, each request has the whole axis
  int count;
  int length;  // of the axis

  __device__ explicit operator bool() const { return starts.data != nullptr; }

  // An entry outside the axis counts as the next that is inside, so that a bisection still works.
  __device__ int operator[](int request) const {
#pragma unroll 1
    for (; request <= count; ++request) {
      if (const uint64_t start = starts[request]; start <= uint64_t(length)) return start;
    }
    return length;
  }

  // Empty if it reaches outside the axis: cut to fit, it would take in other requests' items.
  __device__ Span span(int request) const {
    if (!*this) return {0, length};
    const PendingInteger first = starts.fetch(request), last = starts.fetch(request + 1);
    const uint64_t begin = first.get(), end = last.get();
    return begin <= end && end <= uint64_t(length) ? Span{int(begin), int(end)} : Span{0, 0};
  }

  // Calls `visit` with each stretch that no request has. By a whole warp.
  template <typename Visit>
  __device__ void for_each_gap(Visit visit) const {
    int covered = 0;
    for (int first = 0; first <= count; first += WARP_SIZE) {
      const int request = first + lane_index();
      const Span own = request < count ? span(request) : Span{length, length};
      int reach = max(own.end, covered);
#pragma unroll
      for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
        reach = max(reach, __shfl_up_sync(FULL_WARP, reach, distance));
      }
      const int earlier = __shfl_up_sync(FULL_WARP, reach, 1);
      const Span gap = {lane_index() == 0 ? covered : earlier, own.begin};
      for (uint32_t lanes = __ballot_sync(FULL_WARP, gap.size() > 0); lanes; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        visit(Span{__shfl_sync(FULL_WARP, gap.begin, lane), __shfl_sync(FULL_WARP, gap.end, lane)});
      }
      covered = __shfl_sync(FULL_WARP, reach, WARP_SIZE - 1);
    }
  }
};
