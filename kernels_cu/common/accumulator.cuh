// A warp's 16 rows of a product's sums or of an operand, in the layout that mma and wgmma share.
#pragma once

#include "common/ptx/mma.cuh"
#include "common/vector.cuh"
#include "common/warp.cuh"

constexpr int FRAGMENT = 16;  // rows, and columns of 16 bits
constexpr int ROW_LANES = 4;  // that share a row

// Register i holds what entries 2 i and 2 i + 1 of an Accumulator are.
using Fragment = Vector<uint32_t, 4>;

// The same, in the order that the right side of a product takes. Converting costs moves, unless the
// Fragment has no other use.
struct RightFragment {
  Fragment pairs;

  RightFragment() = default;
  __device__ RightFragment(const Fragment& left) {
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = left[i % 2 * 2 + i / 2];
  }
};

// A number for each of a thread's two rows.
struct PerRow {
  float values[2];

  __device__ float& operator[](int row) { return values[row]; }
  __device__ float operator[](int row) const { return values[row]; }
};

// Of every 8 columns a thread has four entries: two neighbours in each of its two rows.
template <int COLUMNS, typename Value = float>
struct Accumulator {
  static constexpr int ENTRIES = COLUMNS / 2, ROW_ENTRIES = ENTRIES / 2;

  Value entries[ENTRIES];

  __device__ static int row(int entry) { return lane_index() / ROW_LANES + entry / 2 % 2 * 8; }
  __device__ static int column(int entry) {
    return 8 * (entry / 4) + 2 * (threadIdx.x % ROW_LANES) + entry % 2;
  }

  template <typename Function>
  __device__ static Accumulator of(Function value_of_entry) {
    Accumulator sums;
#pragma unroll
    for (int entry = 0; entry < ENTRIES; ++entry) sums[entry] = value_of_entry(entry);
    return sums;
  }

  __device__ Value& operator[](int entry) { return entries[entry]; }
  __device__ Value operator[](int entry) const { return entries[entry]; }
  __device__ Value& in_row(int row, int i) { return entries[i / 2 * 4 + 2 * row + i % 2]; }

  // The columns from `index` * WIDTH on.
  template <int WIDTH = FRAGMENT>
  __device__ Accumulator<WIDTH, Value>& part(int index) {
    return *reinterpret_cast<Accumulator<WIDTH, Value>*>(entries + index * WIDTH / 2);
  }

  // Such a part, as an operand of the next product.
  template <typename As>
  __device__ Fragment rounded(int index = 0) const {
    const Value* first = entries + index * FRAGMENT / 2;
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment[i] = pack_pair<As>(first[2 * i], first[2 * i + 1]);
    return fragment;
  }

  __device__ void scale_rows(PerRow factors) {
#pragma unroll
    for (int entry = 0; entry < ENTRIES; ++entry) entries[entry] *= factors[entry / 2 % 2];
  }
};

// sums += a b^T by one warp, for 8 rows of b. Sums of int are of int8 codes.
template <typename As, typename Value>
__device__ void mma(Accumulator<8, Value>& sums, const Fragment& a, uint32_t low, uint32_t high) {
  if constexpr (is_same<Value, int> || is_same<As, float8_e4m3fn>) {
    mma_m16n8k32(sums.entries, a.elements, low, high);
  } else {
    mma_m16n8k16<As>(sums.entries, a.elements, low, high);
  }
}

// For 16 rows of b.
template <typename As>
__device__ void mma(Accumulator<FRAGMENT>& sums, const Fragment& a, const RightFragment& b) {
  mma<As>(sums.part<8>(0), a, b.pairs[0], b.pairs[1]);
  mma<As>(sums.part<8>(1), a, b.pairs[2], b.pairs[3]);
}
