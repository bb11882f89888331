// From a tile of q . k to the logits that softmax sees. In order: scale, soft cap, ALiBi, mask,
// users' hooks, window.
//
// Constants: HAS_SOFTCAP, HAS_ALIBI, HAS_MASK, HAS_KEY_SCALES (k and v have a scale for each key),
// K_BY_CHANNEL and V_BY_CHANNEL (see channels.cuh).
#pragma once

#include "attention/problem.cuh"
#include "common/accumulator.cuh"
#include "common/binade.cuh"

// If not, scaling is left to softmax, which gets it for free.
constexpr bool MODIFIES_SCORES = HAS_SOFTCAP || HAS_ALIBI || HAS_MASK || HAS_HOOKS;

constexpr bool SCALES_EACH_KEY = HAS_KEY_SCALES && !K_BY_CHANNEL;
constexpr bool SCALES_EACH_VALUE = HAS_KEY_SCALES && !V_BY_CHANNEL;

// The one scale of all of a KV head's keys or values; 1 if there is none, or there are more.
__device__ inline float head_scale(const Rows<const float>& scales, int layer, int kv_head) {
  if (sizeof(Cached) > 1 || HAS_KEY_SCALES || IS_NVFP4) return 1.0f;
  return load_word<float>(scales.row(layer, 0, 0, kv_head));
}

// The power of two in which a row of q counts when it is multiplied as float16. It brings the
// largest element to 2^14 or more, so any within 2^-28 of that has all of float16's precision.
__device__ inline float query_unit(float largest) {
  return binade_of(fmaxf(largest * 0x1p-14f, 0x1p-126f));
}

template <int KEYS>
__device__ void scale_keys(Accumulator<KEYS>& scores, const float* scales) {
#pragma unroll
  for (int e = 0; e < scores.ENTRIES; ++e) scores[e] *= scales[scores.column(e)];
}

// What a thread keeps about each of its two rows.
struct QueryRow {
  RowPlace place;
  Span keys;
  float scale;
  float slope;

  // What turns the row's entries into base-2 logits after `modify_scores`. It is positive.
  __device__ float softmax_factor() const {
    return MODIFIES_SCORES ? 1.0f : fmaxf(scale * LOG2_E, 1e-30f);
  }
};

// A row past the tile's end repeats the last one.
__device__ inline QueryRow query_row(const Problem& p, const Request& request,
                                     const QueryTile& tile, int kv_head, int row_in_tile) {
  const RowPlace at = p.output.place(tile, kv_head, min(row_in_tile, tile.num_rows - 1));
  float scale = p.scale * (K_BY_CHANNEL ? 1.0f : head_scale(p.k_scales, p.layer(), kv_head));
  if (sizeof(Query) == 1) scale *= load_word<float>(at.in(p.q_scales));
  const float slope = HAS_ALIBI ? p.alibi_slopes[at.head] : 0.0f;
  return {at, p.window(request, at.token, at.token), scale, slope};
}

// tanh.approx is good to 2^-11 only, which a cap of 50 would magnify.
__device__ inline float soft_cap(float score, float cap) {
  const float doubled = score * (2.0f * LOG2_E * rcp_approx(cap));
  return fmaf(-2.0f * cap, rcp_approx(exp2_approx(doubled) + 1.0f), cap);
}

// A mask of uint8_t has eight columns to a byte, the first in the lowest bit.
template <typename Element>
__device__ float apply_entry(float score, const Element* mask_row, uint32_t column) {
  if constexpr (is_same<Element, bool>) {
    return load_word<uint8_t>(mask_row + column) ? score : -infinity();
  } else if constexpr (is_same<Element, uint8_t>) {
    return load_word<uint8_t>(mask_row + column / 8) & 1 << column % 8 ? score : -infinity();
  } else {
    return score + to_float(load_word<Element>(mask_row + column));
  }
}

// Replaces each score with `change(score, row, key)`.
template <int KEYS, typename Change>
__device__ void change_scores(Accumulator<KEYS>& scores, const QueryRow (&rows)[2], int first_key,
                              Change change) {
#pragma unroll
  for (int e = 0; e < scores.ENTRIES; ++e) {
    scores[e] = change(scores[e], rows[e / 2 % 2], first_key + scores.column(e));
  }
}

// Keys before the mask's first column are seen, and those past its last are not. They read the
// nearest column all the same: without branches, a tile's loads are in flight together.
template <int KEYS>
__device__ void apply_mask(Accumulator<KEYS>& scores, const Problem& p, const Request& request,
                           const QueryRow (&rows)[2], int first_key) {
  const int origin = p.masks_new_keys ? request.position(request.tokens.begin) : -request.first_key;
  const auto outside = [](float score, const QueryRow&, int column) {
    return column < 0 ? score : -infinity();
  };
  if (p.mask_columns == 0) return change_scores(scores, rows, first_key - origin, outside);
  const auto masked = [&](float score, const QueryRow& row, int column) {
    const uint32_t nearest = min(uint32_t(column), uint32_t(p.mask_columns - 1));
    const float inside = apply_entry(score, row.place.in(p.mask), nearest);
    return nearest == column ? inside : outside(score, row, column);
  };
  change_scores(scores, rows, first_key - origin, masked);
}

template <int KEYS>
__device__ void modify_scores(Accumulator<KEYS>& scores, const Problem& p, const Request& request,
                              const QueryRow (&rows)[2], int first_key) {
  if constexpr (MODIFIES_SCORES) {
    change_scores(scores, rows, first_key, [&](float product, const QueryRow& row, int key) {
      float score = product * row.scale;
      if (HAS_SOFTCAP) score = soft_cap(score, p.softcap);
      if (HAS_ALIBI) score -= row.slope * abs(request.position(row.place.token) - key);
      return score;
    });
    if (HAS_MASK) apply_mask(scores, p, request, rows, first_key);
    const int padding = request.first_key;
    const auto hooked = [&](float score, const QueryRow& row, int key) {
      const auto [index, token, head] = row.place;
      const int query = padding + request.position(token);
      return __fmul_rn(p.hook_arguments.apply(score, index, head, token, query, key), LOG2_E);
    };
    change_scores(scores, rows, padding + first_key, hooked);
  }
}

// Needed only for a tile that `Problem::keys_of_all` does not cover, or that has `holes`. A bit
// for each of the thread's keys takes a third of the instructions of comparing each with both
// edges.
template <int KEYS>
__device__ void mask_outside_window(Accumulator<KEYS>& scores, const QueryRow (&rows)[2],
                                    int first_key, uint32_t holes) {
  static_assert(Accumulator<KEYS>::ROW_ENTRIES <= 32);
  const auto keys_before = [&](int key) {
    const uint32_t distance = min(max(key - first_key - scores.column(0), 0), KEYS);
    return uint32_t((uint64_t(1) << (distance / 8 * 2 + min(distance % 8, 2u))) - 1);
  };
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const uint32_t hidden =
        ~keys_before(rows[row].keys.end) | keys_before(rows[row].keys.begin) | holes;
#pragma unroll
    for (int i = 0; i < scores.ROW_ENTRIES; ++i) {
      if (hidden & 1u << i) scores.in_row(row, i) = -infinity();
    }
  }
}
