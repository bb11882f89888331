// bfloat16 weights in 12 bits each, with no loss.
//
// A code is a bfloat16 whose four highest exponent bits are zero, and are not stored. Times its
// row's power of two it is the weight: so a row has a window of 15 exponents, and subnormal codes
// give zero and some values below the window. Any other weight is an escape. Its code is +0, and
// its bits are in a list, in the order of the columns.
//
// A row is cut into units of two runs of 32 columns, each for the four members of an mma's quad:
//
//   bytes  0 to 31   low bytes of the first run: eight for each member, of its four pairs
//   bytes 32 to 63   those of the second run
//   bytes 64 to 95   for each member, a word of high nibbles for either run
//
// Pair p of member m is columns 8p + 2m and 8p + 2m + 1, as an mma takes them.
#pragma once

#include "common/codes.cuh"

// Each row's escapes from its third on, and then NO_ESCAPE, if it has two or more.
struct EscapeList {
  const int* entries;
  int size;
};

namespace lossless {

constexpr int RUN = 32, UNIT = 2 * RUN, MEMBERS = 4;
constexpr int UNIT_BYTES = 96, PART_BYTES = 32, MEMBER_BYTES = 8;

// The sign and three exponent bits of four high bytes. The bits between hold another four.
constexpr uint32_t HIGH_BITS = 0x87878787;

// An escape is its column above its bits, so that escapes compare as their columns do.
constexpr uint32_t NO_ESCAPE = 0xFFFFFFFF;
__device__ inline uint32_t escape_at(uint32_t column, uint32_t bits = 0) {
  return column << 16 | bits;
}

// What a member reads of one run. `locate` gives the address of a byte of the row.
struct RunCodes {
  uint2 low;
  uint32_t high;

  template <typename Locate>
  __device__ static RunCodes read(Locate locate, uint32_t k, uint32_t member) {
    const uint32_t first = k / UNIT * UNIT_BYTES + member * MEMBER_BYTES, run = k / RUN % 2;
    const uint2 highs = load_word<uint2>(locate(first + 2 * PART_BYTES));
    return {load_word<uint2>(locate(first + run * PART_BYTES)), run ? highs.y : highs.x};
  }
};

// A row's header, and then one thread's place in its escapes. Most rows need no list, and the load
// of an entry has until the next escape to arrive.
struct RowDecoder {
  uint32_t factor;  // a pair of bfloat16
  uint32_t escape;
  uint32_t following;
  uint32_t list_index;

  __device__ static RowDecoder from(const int* header) {
    const auto word = [&](int i) { return load_word<uint32_t>(header + i); };
    return {word(0), word(1), word(2), word(3)};
  }

  // The member's pairs of the runs from column k on, with zeros for the escapes.
  template <int PAIRS, typename Locate>
  __device__ void widen(uint32_t (&pairs)[PAIRS], Locate locate, uint32_t k,
                        uint32_t member) const {
#pragma unroll
    for (int first = 0; first < PAIRS; first += 4) {
      const auto [low, high] = RunCodes::read(locate, k + first / 4 * RUN, member);
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        const uint32_t highs = (p < 2 ? high : high << 4 | high >> 28) & HIGH_BITS;
        const uint32_t pair = __byte_perm(p < 2 ? low.x : low.y, highs, p % 2 ? 0x7362 : 0x5140);
        pairs[first + p] = fma_pair<bfloat16>(pair, factor, codes::SIGNS);
      }
    }
  }

  // Puts the escapes into such pairs. Their first column, k, must not go down from call to call.
  template <int PAIRS>
  __device__ void restore(uint32_t (&pairs)[PAIRS], const EscapeList& list, uint32_t k,
                          uint32_t member) {
    constexpr uint32_t COLUMNS = PAIRS / 4 * RUN;
#pragma unroll 1
    for (; __builtin_expect(escape < escape_at(k + COLUMNS), false); advance(list)) {
      const uint32_t column = (escape >> 16) - k, bits = (escape & 0xFFFF) << column % 2 * 16;
      if (PAIRS > 4 && column >= COLUMNS) continue;
#pragma unroll
      for (int p = 0; p < PAIRS; ++p) pairs[p] |= column / 2 == MEMBERS * p + member ? bits : 0;
    }
  }

 private:
  __device__ void advance(const EscapeList& list) {
    escape = following;
    following = NO_ESCAPE;
    if (escape != NO_ESCAPE && list_index < uint32_t(list.size)) {
      following = load_word<uint32_t>(list.entries + list_index++);
    }
  }
};

}  // namespace lossless
