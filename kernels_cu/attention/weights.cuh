// The portable kernel's step of the online softmax, for all of a warp's slabs at once.
//
// A peak moves only when a logit exceeds it by PEAK_SLACK. Until then no lane needs another's
// scores, and the exponentials can overlap the second product. A row's bits never depend on whether
// its neighbours' peaks move, as batch_invariant requires.
#pragma once

#include "attention/products.cuh"

constexpr int PEAK_SLACK = 8;

// Whether a peak needs no `bounded_factor`.
__device__ inline bool is_moderate(float peak) { return fabsf(peak) < 0x1p24f; }

// Whether both peaks are moderate, and this lane's scores leave them where they are.
__device__ inline bool leaves_peaks(const Scores& scores, PerRow factors, PerRow peaks) {
  PerRow greatest = {scores[0], scores[2]};
#pragma unroll
  for (int e = 1; e < scores.ENTRIES; ++e) {
    greatest[e / 2 % 2] = fmaxf(greatest[e / 2 % 2], scores[e]);
  }
  const auto stays = [&](int row) {
    const float logit = __fmul_rn(greatest[row], factors[row]);
    return is_moderate(peaks[row]) & !(logit - peaks[row] > PEAK_SLACK);
  };
  return stays(0) & stays(1);
}

// Turns scores into weights, and shrinks the earlier weighted values to match.
__device__ __forceinline__ void weigh(Scores (&scores)[SLABS], Softmax (&softmax)[SLABS],
                                      Values (&values)[SLABS], const QueryRow (&rows)[SLABS][2],
                                      const float* value_scales) {
  PerRow factors[SLABS], offsets[SLABS], shrink[SLABS];
  bool peaks_stay = true;
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
    factors[slab] = {rows[slab][0].softmax_factor(), rows[slab][1].softmax_factor()};
    offsets[slab] = softmax[slab].peak;
    shrink[slab] = {1.0f, 1.0f};
    peaks_stay &= leaves_peaks(scores[slab], factors[slab], offsets[slab]);
  }
  if (__builtin_expect(__any_sync(FULL_WARP, !peaks_stay), false)) {
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      PerRow bounded = factors[slab];
      softmax[slab].raise_peaks<PEAK_SLACK>(scores[slab], bounded, offsets[slab], shrink[slab]);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        if (const float peak = softmax[slab].peak[row]; is_moderate(peak)) {
          offsets[slab][row] = peak;
        } else {
          factors[slab][row] = bounded[row];
        }
      }
      if (!Softmax::HAS_UNITS) values[slab].scale_rows(shrink[slab]);
    }
  }
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
    softmax[slab].exponentiate(scores[slab], factors[slab], offsets[slab]);
    if (SCALES_EACH_VALUE) scale_keys(scores[slab], value_scales);
    if (Softmax::HAS_UNITS)
      shrink_sums(values[slab], softmax[slab].keep_in_range(scores[slab], shrink[slab]));
  }
}
