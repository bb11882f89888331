// An `Output` that writes codes and scales: the one place where rows are quantized.
//
//   scale = range / the codes' range / global_scale, rounded to Scale
//   code = x / (scale * global_scale) + zero
//
// SOURCE says where a block's scale comes from: the `tile` itself, which then holds whole blocks;
// ranges `measured` by an earlier pass; or the caller, who has `given` it. Every thread works out
// the scales that it needs, and the one with a block's first element stores them.
//
// Constants: Code, Scale, Given, Zero (element types), SOURCE, LAYOUT, HAS_GLOBAL_SCALE,
// IS_ROW_LOCAL (no block spans two rows), and those of range.cuh and blocks.cuh.
#pragma once

#include "common/scaling.cuh"
#include "quant/range.cuh"

constexpr float LEAST_INTEGER = -LARGEST_CODE<Code> - 1;
constexpr float CODE_RANGE = LARGEST_CODE<Code> - (HAS_ZEROS ? LEAST_INTEGER : 0);

struct Scaling {
  Divisor divisor;
  float zero;

  __device__ float operator()(float x) const {
    constexpr bool IS_POWER_OF_TWO = is_same<Scale, float8_e8m0fnu>;
    const float quotient = IS_POWER_OF_TWO ? x * divisor.reciprocal : divisor.divide(x);
    if (!HAS_ZEROS) return quotient;
    return (is_same<Zero, float> ? quotient : rintf(quotient)) + zero;  // encoding rounds the sum
  }
};

// What all blocks of a row share.
struct RowLimits {
  float min_abs;
  float max_abs;
  Divisor global_scale;

  __device__ Range bounded(Range range) const {
    const float above = fmaxf(range.above, min_abs);
    return {fminf(above, max_abs), HAS_ZEROS ? fminf(range.below, max_abs) : 0.0f};
  }
};

__device__ inline Range load_range(const float* range) {
  return {load_word<float>(range), HAS_ZEROS ? load_word<float>(range + 1) : 0.0f};
}

__device__ inline float step_of(Range range, float steps) {
  return Divisor{steps, 1 / steps}.divide(HAS_ZEROS ? range.above + range.below : range.above);
}

// A scale that is given as NaN is stored so, lest the codes pass for numbers.
template <typename Stored>
__device__ Stored keeping_nan(Stored scale, float wanted) {
  Vector<Stored, 1> nan;
  nan.words[0] = typename Vector<Stored, 1>::Word(-1);  // in every type
  return isnan(wanted) ? nan[0] : scale;
}

struct Output {
  Rows<uint8_t> values;
  PerBlock<Scale> scales;
  PerBlock<Zero> zeros;
  Rows<float> global_scales;
  Blocks blocks;
  RowCounter global_spanned;    // along the axes that share a global scale
  PerBlock<const Given> given;  // the global scale, if the format has one
  int64_t given_expert_stride;
  PerBlock<const Zero> given_zeros;
  PerBlock<const float> ranges;
  const float* whole_range;  // if the global scale is not given
  float min_abs;
  Floats max_abs;

  __device__ RowLimits settle_row(const Place& place) const {
    RowLimits limits = {min_abs, max_abs[0], {1.0f, 1.0f}};
    if (!HAS_GLOBAL_SCALE || !place.columns.has(0)) return limits;
    constexpr float STEPS = CODE_RANGE * LARGEST_CODE<float8_e4m3fn>;
    const float wanted = whole_range
                             ? step_of(limits.bounded(load_range(whole_range)), STEPS)
                             : given.read({place.index}, place.expert * given_expert_stride);
    const float scale = clamp_scale(wanted);
    if (place.columns[0] == 0 && global_spanned[place.index] == 0) {
      store_word(place.index.in(global_scales), keeping_nan(scale, wanted));
    }
    limits.global_scale = Divisor::of(scale);
    return limits;
  }

  // For the block that holds this column. `range` counts only if the SOURCE is the tile.
  __device__ Scaling settle_block(const Place& place, int column, Range range,
                                  RowLimits limits) const {
    const Divisor global = limits.global_scale;
    const bool exists = column < place.columns.end;
    if (SOURCE != ScaleSource::tile && !exists) return {};
    const Block block = blocks.locate(place.index, column);
    float wanted;
    if constexpr (SOURCE == ScaleSource::given) {
      wanted = given.read(block, place.expert * given_expert_stride);
    } else {
      if constexpr (SOURCE == ScaleSource::measured) range = load_range(ranges.at(block));
      range = limits.bounded(range);
      wanted = step_of(range, CODE_RANGE);
      if (HAS_GLOBAL_SCALE) wanted = global.divide(wanted);
    }
    const Scale scale = round_scale<Scale>(wanted);
    const float step =
        HAS_GLOBAL_SCALE ? clamp_scale(to_float(scale) * global.value) : to_float(scale);
    Scaling scaling = {Divisor::of(step)};
    if constexpr (HAS_ZEROS && SOURCE == ScaleSource::given) {
      scaling.zero = load_word<Zero>(given_zeros.at(block));
    } else if constexpr (HAS_ZEROS) {
      scaling.zero = LEAST_INTEGER + fminf(rintf(scaling.divisor.divide(range.below)), CODE_RANGE);
    }
    if (exists && block.starts_here) {
      const Scale kept = SOURCE == ScaleSource::given ? keeping_nan(scale, wanted) : scale;
      store_word(scales.at<LAYOUT>(block), IS_ROW_LOCAL && place.is_padding ? Scale{} : kept);
      if (HAS_ZEROS) store_word(zeros.at(block), Zero(scaling.zero));
    }
    return scaling;
  }

  // Every thread of the block must call it.
  template <typename Element>
  __device__ void write(const Place& place, const Tile<Element>& tile) const {
    constexpr bool MEASURES = SOURCE == ScaleSource::tile;
    const Columns columns = place.to_write();
    uint8_t* row = place.index.in(values);
    const RowLimits limits = settle_row(place);
    Scaling scaling;
    SpanRanges ranges_here = {};
    if constexpr (BLOCK_WIDTH == 0) {
      scaling = settle_block(place, columns[0], MEASURES ? tile_range(tile) : Range{}, limits);
    } else if constexpr (MEASURES) {
      ranges_here = span_ranges(tile);  // all first, or the compiler delays the later loads
    }
#pragma unroll
    for (int v = 0; v < THREAD_VECTORS; ++v) {
      auto floats = to_floats(tile.vectors[v]);
#pragma unroll
      for (int s = 0; s < SPANS; ++s) {
        if constexpr (BLOCK_WIDTH != 0) {
          scaling = settle_block(place, columns[v] + s * SPAN, ranges_here.of[v][s], limits);
        }
#pragma unroll
        for (int i = s * SPAN; i < (s + 1) * SPAN; ++i) floats[i] = scaling(floats[i]);
      }
      const auto packed = encode<Code>(floats);
      if (columns.has(v)) store(row + uint32_t(columns[v]) / CODES_PER_BYTE<Code>, packed);
    }
  }
};
