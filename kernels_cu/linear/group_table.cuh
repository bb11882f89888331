// The scales and zero points that one step of the portable GEMM needs, ready to use in shared
// memory. Each is loaded and converted by one thread, whatever its type and strides.
#pragma once

#include "linear/decode.cuh"
#include "linear/tiling.cuh"

// Whether the operand has scales, or zero points, that go on the sums of stretches of the depth.
template <typename Format>
constexpr bool SHIFTS_SUMS = Format::HAS_ZEROS && !DECODES_ZERO<Format>;
template <typename Format>
constexpr bool SCALES_SUMS = Format::GROUP > 0 && !DECODES_SCALE<Format>;

// The longest stretch that never crosses from one group into the next. MAX_SPAN divides WARP_DEPTH.
template <typename Format>
constexpr int SPAN = Format::GROUP % MAX_SPAN == 0 ? MAX_SPAN : Format::GROUP & -Format::GROUP;

template <typename Format, int ROWS>
struct alignas(8) GroupTable {
  static constexpr int SPANS = STEP_DEPTH / SPAN<Format>;
  static constexpr int PITCH = ROWS + 2;  // spreads a row's spans over the banks

  float scales[SCALES_SUMS<Format> ? SPANS * PITCH : 2];
  uint32_t terms[HAS_TERMS<Format> || SHIFTS_SUMS<Format> ? SPANS * PITCH : 2];  // or float zeros

  __device__ static uint32_t index(uint32_t row, uint32_t k) {
    return k / SPAN<Format> * PITCH + row;
  }
  // `own` is the index of a thread's first entry, and `further` is known at compile time.
  __device__ float scale(uint32_t own, int further) const {
    return SCALES_SUMS<Format> ? (scales + own)[further] : 1.0f;
  }
  __device__ uint32_t term(uint32_t own, int further) const {
    return HAS_TERMS<Format> ? (terms + own)[further] : 0;
  }
  __device__ float zero(uint32_t own, int further) const {
    return SHIFTS_SUMS<Format> ? __uint_as_float((terms + own)[further]) : 0.0f;
  }
};

// One thread's part in filling such tables. With a VECTOR above 1, a row's scales are adjacent and
// aligned, and spans are groups. Rows and groups that do not exist get the values of some that do.
template <typename Format, int ROWS, int VECTOR>
class GroupLoader {
  using Table = GroupTable<Format, ROWS>;
  using Scale = typename Format::Scale;
  using Zero = typename Format::Zero;
  static constexpr bool HAS_GROUPS = Format::GROUP > 0;
  static constexpr int ROW_THREADS = Table::SPANS / VECTOR;
  static constexpr int PASS_ROWS = THREADS / ROW_THREADS;
  static constexpr int PASSES = ceil_div(ROWS, PASS_ROWS);
  static_assert(THREADS % ROW_THREADS == 0 && (VECTOR == 1 || !Format::HAS_ZEROS));

  const Operand<Format>& operand;
  uint32_t first_k = computed_once(own_k());
  uint32_t last_group;
  int own_index = computed_once(Table::index(own_row(0), own_k()));
  const Scale* scale_rows[PASSES];
  const Zero* zero_rows[PASSES];
  Vector<Scale, VECTOR> scales[PASSES] = {};
  decltype(+Zero()) zeros[PASSES] = {};  // each fills a register

  __device__ static uint32_t own_row(int pass) {
    return pass * PASS_ROWS + threadIdx.x / ROW_THREADS;
  }
  __device__ static bool has_row(int pass) { return ROWS % PASS_ROWS == 0 || own_row(pass) < ROWS; }
  __device__ static uint32_t own_k() { return threadIdx.x % ROW_THREADS * VECTOR * SPAN<Format>; }
  __device__ uint32_t own_group(int step) const {
    return min(operand.group_of(step * STEP_DEPTH + first_k), last_group);
  }
  __device__ const Scale* own_scales(int pass, int step) const {
    return scale_rows[pass] + own_group(step) * (VECTOR > 1 ? 1 : operand.scales.strides[2]);
  }

 public:
  template <typename Locate>
  __device__ GroupLoader(const Operand<Format>& operand, int batch, int depth, Locate locate)
      : operand(operand), last_group(computed_once(operand.group_of(depth - 1) / VECTOR * VECTOR)) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int row = locate(own_row(pass));
      if (HAS_GROUPS) scale_rows[pass] = computed_once(operand.scale_address(batch, row, 0));
      if (Format::HAS_ZEROS) zero_rows[pass] = computed_once(operand.zero_address(batch, row, 0));
    }
  }

  __device__ void prefetch(int step) const {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      if (HAS_GROUPS && has_row(pass)) prefetch_l2(own_scales(pass, step));
    }
  }

  // Starts the loads that `publish` waits for.
  __device__ void fetch(int step) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      if (!has_row(pass)) continue;
      if constexpr (HAS_GROUPS && VECTOR * sizeof(Scale) < 4) {
        // Filling only part of a register would wait for the load at once.
        scales[pass].pairs[0] = load<VECTOR>(own_scales(pass, step)).words[0];
      } else if constexpr (HAS_GROUPS) {
        scales[pass] = load<VECTOR>(own_scales(pass, step));
      }
      if (Format::HAS_ZEROS) {
        zeros[pass] = load_word<Zero>(zero_rows[pass] + own_group(step) * operand.zeros.strides[2]);
      }
    }
  }

  __device__ void publish(Table& table) const {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      if (!has_row(pass)) continue;
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        const int index = own_index + pass * PASS_ROWS + i * Table::PITCH;
        const float scale = own_scale(pass, i);
        if (SCALES_SUMS<Format>) table.scales[index] = scale;
        if (DECODES_SCALE<Format>) table.terms[index] = scale_term<Format>(scale);
        if (DECODES_ZERO<Format>) table.terms[index] = quick_zero_term<Format>(zeros[pass]);
        if (SHIFTS_SUMS<Format>) table.terms[index] = __float_as_uint(zeros[pass]);
      }
    }
  }

 private:
  __device__ float own_scale(int pass, int i) const {
    if constexpr (is_same<Scale, float8_e4m3fn> && VECTOR >= 4) {  // converts two at a time
      return decode_one<Scale>(scales[pass].pairs[i / 4], i % 4);
    }
    return to_float(scales[pass][i]);
  }
};
