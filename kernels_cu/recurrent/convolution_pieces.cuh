// What both kernels of the causal convolution share:
//   y[t, c] = activation(bias[c] + sum over k of weight[c, k] * x[t - (WIDTH - 1) + k, c])
//
// Each request is cut into pieces of PIECE tokens, counted from its own start. A piece needs the
// HISTORY inputs before it, and only a request's first piece finds them in the state: PIECE
// is at least HISTORY, unless no request is longer than it.
//
// Constants: T, Weight (element types), WIDTH, PIECE, VECTOR (channels per thread), IS_RAGGED,
// HAS_ACTIVATION, ACTIVATION.
#pragma once

#include "common/activation.cuh"
#include "common/offsets.cuh"
#include "common/segments.cuh"
#include "common/vector.cuh"

constexpr int HISTORY = WIDTH - 1;

__device__ inline int clamp_index(int64_t index, int most) {
  return index < 0 ? 0 : index > most ? most : index;
}

struct Piece {
  int request;
  int first;       // the request's first token in x
  int length;      // of the request
  int start, end;  // within the request
  int index;
  int64_t layer, slot;
  bool is_padding;
};

// A piece as a launch that has located it hands it to the next.
struct alignas(16) Stretch {
  int request;
  int first;  // token of x
  int count;
  int is_padding;
};

struct Batch {
  Rows<const T> x;     // [requests, tokens, channels, 1]; if IS_RAGGED, the first stride is 0
  Rows<T> y;           // likewise
  Rows<T> histories;   // [pieces, HISTORY, channels, 1]
  Stretch* stretches;  // [pieces], or null
  Offsets cu_seqlens;
  Integers state_indices;
  Integers layer;
  int64_t num_slots;
  int num_layers;
  int requests;
  int tokens;
  int channels;
  bool keeps_padding;

  __device__ Piece locate(int index) const {
    Piece piece = IS_RAGGED ? locate_ragged(index) : locate_batched(index);
    piece.index = index;
    piece.end = piece.start + min(PIECE, piece.length - piece.start);
    piece.slot = piece.is_padding ? -1 : piece.request;
    if (state_indices.data && piece.slot >= 0) piece.slot = state_indices[piece.request];
    piece.layer = layer[0];
    piece.is_padding =
        piece.slot < 0 || piece.slot >= num_slots || piece.layer < 0 || piece.layer >= num_layers;
    if (piece.is_padding && keeps_padding) piece.end = piece.start;
    return piece;
  }

  __device__ void hand_on(const Piece& piece) const {
    store_word(stretches + piece.index, Stretch{piece.request, piece.first + piece.start,
                                                piece.end - piece.start, piece.is_padding});
  }

  __device__ Piece locate_batched(int index) const {
    const uint32_t pieces = ceil_div(tokens, PIECE);
    return {int(index / pieces), 0, tokens, int(index % pieces) * PIECE};
  }

  // The tokens before the first request and past the last count as two more, -1 and `requests`. All
  // first pieces come first. Then each multiple of PIECE in x stands for the next piece that starts
  // at or after it in its request.
  __device__ Piece locate_ragged(int index) const {
    const bool is_first = index < requests + 2;
    const int multiple = is_first ? 0 : (index - requests - 1) * PIECE;
    const int request = (is_first ? index : segment_of(*this, requests + 2, multiple)) - 1;
    Span own = uint32_t(request) < requests ? cu_seqlens.span(request) : Span{0, 0};
    Piece piece = {request};
    piece.is_padding = own.size() == 0;
    if (piece.is_padding) own = {(*this)[request + 1], (*this)[request + 2]};
    piece.first = own.begin;
    piece.length = own.size();
    if (is_first) return piece;
    piece.start = multiple > own.begin ? ceil_div(multiple - own.begin, PIECE) * PIECE : own.size();
    return piece;
  }

  // Where request `number - 1` starts.
  __device__ int operator[](int number) const { return number > 0 ? cu_seqlens[number - 1] : 0; }
};

using Channels = Vector<float, VECTOR>;

struct Taps {
  Channels weights[WIDTH];
  Channels bias;

  // Of WIDTH inputs, the last being the token's own.
  __device__ Channels apply(const Channels* inputs) const {
    Channels sums = bias;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
#pragma unroll
      for (int k = 0; k < WIDTH; ++k) sums[i] = fmaf(weights[k][i], inputs[k][i], sums[i]);
      if (HAS_ACTIVATION) sums[i] = activate<ACTIVATION>(sums[i]);
    }
    return sums;
  }
};

struct Filter {
  const Weight* weight;  // [channels, WIDTH]
  const Weight* bias;

  __device__ Taps taps(int channel) const {
    Taps taps = {};
#pragma unroll
    for (int v = 0; v < WIDTH; ++v) {
      const Channels values = to_floats(load<VECTOR>(weight + channel * WIDTH + v * VECTOR));
#pragma unroll
      for (int i = v * VECTOR; i < (v + 1) * VECTOR; ++i) {
        taps.weights[i % WIDTH][i / WIDTH] = values[i % VECTOR];
      }
    }
    if (bias) taps.bias = to_floats(load<VECTOR>(bias + channel));
    return taps;
  }
};
