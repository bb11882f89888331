// A request's state: `rows` of its latest inputs. Inputs are numbered from the call's first, so
// those of earlier calls have negative numbers. KEEPING says which row holds which:
//   latest: the last row has the newest input.
//   drafts: the call's first input follows HISTORY - 1 older ones, and its drafts come after it.
//           The cursor is how many of the last call's drafts were accepted.
//   ring:   the cursor is the number of inputs so far, and each lies at its own modulo `rows`.
//
// Constants: KEEPING, IS_STATE_DENSE (channels are adjacent), HAS_ORIGINS (a request may start from
// another slot than its own), and those of pieces.cuh.
#pragma once

#include "recurrent/convolution_pieces.cuh"

using Inputs = Vector<T, VECTOR>;

__device__ inline Inputs load_apart(const T* source, int64_t stride) {
  Inputs values;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) values[i] = load<1>(source + i * stride)[0];
  return values;
}

__device__ inline void store_apart(T* target, int64_t stride, const Inputs& values) {
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) store_word(target + i * stride, values[i]);
}

// Of one thread's channels.
struct State {
  T* data;
  const T* origin;  // where the earlier inputs are
  int64_t row_stride, channel_stride;
  int rows;
  int cursor;
  bool is_fresh;  // earlier inputs count as zeros

  __device__ int ring_row(int input) const { return ((cursor + input) % rows + rows) % rows; }

  __device__ Inputs earlier(int input) const {
    if (is_fresh) return {};
    const int row = KEEPING == Keeping::ring     ? ring_row(input)
                    : KEEPING == Keeping::drafts ? cursor + HISTORY + input
                                                 : rows + input;
    const T* source = origin + row * row_stride;
    return IS_STATE_DENSE ? load<VECTOR>(source) : load_apart(source, channel_stride);
  }

  // No row is read after it has been replaced, since inputs only ever move towards the first row.
  __device__ void append(const T* x, int64_t token_stride, int length) const {
    int oldest = length - rows;
    if (KEEPING == Keeping::drafts) oldest = max(oldest, 1 - HISTORY);
    const bool keeps_earlier = KEEPING == Keeping::ring && !is_fresh && origin == data;
    const int first = keeps_earlier ? max(oldest, 0) : oldest;
#pragma unroll 1
    for (int input = first; input < length; ++input) {
      const Inputs values = input < 0 ? earlier(input) : load<VECTOR>(x + input * token_stride);
      const int row = KEEPING == Keeping::ring ? ring_row(input) : input - oldest;
      T* target = data + row * row_stride;
      IS_STATE_DENSE ? store(target, values) : store_apart(target, channel_stride, values);
    }
  }
};

struct States {
  Rows<T> pool;  // [layers, slots, rows, channels, 1]
  Integers cursors;
  Integers origins;
  Rows<const uint8_t> has_initial_state;  // [requests, 1]
  bool are_all_fresh;                     // stands in for a null has_initial_state
  int rows;

  __device__ State of(const Piece& piece, int channel, int64_t num_slots) const {
    int cursor = 0;
    if (KEEPING == Keeping::drafts) cursor = clamp_index(cursors[piece.request], rows - HISTORY);
    if (KEEPING == Keeping::ring) cursor = cursors[piece.request] % rows;
    const bool is_fresh = has_initial_state
                              ? !load_word<uint8_t>(has_initial_state.row(piece.request))
                              : are_all_fresh;
    const int64_t origin = HAS_ORIGINS ? origins[piece.request] : piece.slot;
    const bool has_origin = !HAS_ORIGINS || (origin >= 0 && origin < num_slots);
    return {pool.row(piece.layer, piece.slot, 0, channel),
            pool.row(piece.layer, has_origin ? origin : piece.slot, 0, channel),
            pool.strides[2],
            pool.strides[3],
            rows,
            cursor,
            is_fresh || !has_origin};
  }
};
