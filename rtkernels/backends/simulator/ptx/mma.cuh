// Host versions of kernels_cu/common/ptx/mma.cuh.
#pragma once

#include "common/ptx/convert.cuh"
#include "common/ptx/memory.cuh"

namespace simulator {

template <int MATRICES, bool TRANSPOSED>
struct LoadMatrices {
  const uint16_t* row;
  uint32_t* fragments;

  static void run(LoadMatrices* const* lanes) {
    for (int lane = 0; lane < LANES; ++lane) {
      const int group = lane / 4, pair = lane % 4 * 2;
      for (int matrix = 0; matrix < MATRICES; ++matrix) {
        LoadMatrices* const* rows = lanes + 8 * matrix;
        const uint32_t low = TRANSPOSED ? rows[pair]->row[group] : rows[group]->row[pair];
        const uint32_t high = TRANSPOSED ? rows[pair + 1]->row[group] : rows[group]->row[pair + 1];
        lanes[lane]->fragments[matrix] = low | high << 16;
      }
    }
  }
};

template <int MATRICES, bool TRANSPOSED>
void load_matrices(uint32_t* fragments, const void* row, Site site) {
  if (lane() < 8 * MATRICES) check_access(row, 16, 16, site);
  LoadMatrices<MATRICES, TRANSPOSED> operand{static_cast<const uint16_t*>(row), fragments};
  collective(ALL_LANES, operand, site);
}

template <typename T>
struct MultiplyAccumulate {
  using Floats4 = float __attribute__((vector_size(16)));

  float* accumulator;
  const uint32_t* a;
  const uint32_t* b;

  static void run(MultiplyAccumulate* const* lanes) {
    float a[16][16];
    Floats4 b[16][2];
    for (int lane = 0; lane < LANES; ++lane) {
      const int group = lane / 4, pair = lane % 4 * 2;
      for (int i = 0; i < 4; ++i) {
        float* place = &a[group + i % 2 * 8][pair + i / 2 * 8];
        *reinterpret_cast<float2*>(place) = unpack_pair<T>(lanes[lane]->a[i]);
      }
      for (int i = 0; i < 2; ++i) {
        const float2 values = unpack_pair<T>(lanes[lane]->b[i]);
        b[pair + i * 8][group / 4][group % 4] = values.x;
        b[pair + i * 8 + 1][group / 4][group % 4] = values.y;
      }
    }
    for (int row = 0; row < 16; ++row) {
      Floats4 sums[2] = {};
      for (int k = 0; k < 16; ++k) {
        sums[0] += a[row][k] * b[k][0];
        sums[1] += a[row][k] * b[k][1];
      }
      for (int column = 0; column < 8; ++column) {
        float* accumulator = lanes[row % 8 * 4 + column / 2]->accumulator;
        accumulator[row / 8 * 2 + column % 2] += sums[column / 4][column % 4];
      }
    }
  }
};

struct MultiplyIntegers {
  int* accumulator;
  const int8_t* a;
  const int8_t* b;

  static void run(MultiplyIntegers* const* lanes) {
    for (int row = 0; row < 16; ++row) {
      for (int column = 0; column < 8; ++column) {
        int& sum = lanes[row % 8 * 4 + column / 2]->accumulator[row / 8 * 2 + column % 2];
        for (int k = 0; k < 32; ++k) {
          const int member = k % 16 / 4, half = k / 16;
          sum += lanes[row % 8 * 4 + member]->a[(row / 8 + 2 * half) * 4 + k % 4] *
                 lanes[column * 4 + member]->b[half * 4 + k % 4];
        }
      }
    }
  }
};

}  // namespace simulator

template <int MATRICES>
void ldmatrix(uint32_t (&fragments)[MATRICES], const void* row,
              simulator::Site site = simulator::Site::here()) {
  simulator::load_matrices<MATRICES, false>(fragments, row, site);
}

template <int MATRICES>
void ldmatrix_transposed(uint32_t (&fragments)[MATRICES], const void* row,
                         simulator::Site site = simulator::Site::here()) {
  simulator::load_matrices<MATRICES, true>(fragments, row, site);
}

template <typename T>
void mma_m16n8k16(float (&accumulator)[4], const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high,
                  simulator::Site site = simulator::Site::here()) {
  const uint32_t b[2] = {b_low, b_high};
  simulator::MultiplyAccumulate<T> operand{accumulator, a, b};
  simulator::collective(simulator::ALL_LANES, operand, site);
}

inline void mma_m16n8k32(int (&accumulator)[4], const uint32_t (&a)[4], uint32_t b_low,
                         uint32_t b_high, simulator::Site site = simulator::Site::here()) {
  const uint32_t b[2] = {b_low, b_high};
  simulator::MultiplyIntegers operand{accumulator, reinterpret_cast<const int8_t*>(a),
                                      reinterpret_cast<const int8_t*>(b)};
  simulator::collective(simulator::ALL_LANES, operand, site);
}
