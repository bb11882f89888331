// NVFP4 keys and values. Codes and scales land in shared memory as they are, and meet in registers:
// float16 holds every product of an e2m1 code and an e4m3 scale exactly.
//
// Constants: GROUP_VECTOR (scales per load).
#pragma once

#include "attention/problem.cuh"
#include "attention/tile_part.cuh"
#include "kv_cache/groups.cuh"

struct KeyAndValueGroups {
  Groups k;
  Groups v;
};

// The scales of a tile of keys or of values.
template <int KEYS, int COLUMNS>
struct GroupTable {
  static constexpr int GROUPS = ceil_div(COLUMNS, GROUP_CHANNELS* GROUP_VECTOR) * GROUP_VECTOR;

  alignas(GROUP_VECTOR) uint8_t scales[IS_NVFP4 ? KEYS : 1][IS_NVFP4 ? GROUPS : 1];

  // One thread copies a key's. Those that are not wanted, or past WIDTH, become zeros.
  template <int WIDTH>
  __device__ void copy(int key, const float8_e4m3fn* source, bool is_wanted) {
#pragma unroll
    for (int group = 0; group < GROUPS; group += GROUP_VECTOR) {
      const bool is_read = is_wanted && group < WIDTH / GROUP_CHANNELS;
      copy_vector<GROUP_VECTOR>(&scales[key][group], &source[group].bits, is_read);
    }
  }

  // A group's scales of two keys, as a pair of float16.
  __device__ uint32_t pair(uint32_t first_key, uint32_t second_key, uint32_t group) const {
    const uint32_t bytes = scales[first_key][group] | scales[second_key][group] << 8;
    return widen_pair<float16, float8_e4m3fn>(bytes, 0);
  }

  // Multiplies the codes that `TilePart::right` gave by their scales.
  template <bool TRANSPOSED>
  __device__ void scale(RightFragments<2>& right, uint32_t first_key, uint32_t first_column) const {
    // A word had two units of one key, or if it is transposed one unit of two keys.
    const uint32_t lane = lane_index(), unit = TRANSPOSED ? lane / ROW_LANES : lane % ROW_LANES * 2;
    const uint32_t group = first_column / GROUP_CHANNELS + unit * UNIT_CODES / GROUP_CHANNELS;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t key =
          first_key + 8 * half + (TRANSPOSED ? lane % ROW_LANES * 2 : lane / ROW_LANES);
      const uint32_t factors = pair(key, key + TRANSPOSED, group);
#pragma unroll
      for (int code = 0; code < UNIT_CODES; ++code) {
        uint32_t& both = right.template of_code<TRANSPOSED>(half, code);
        both = fma_pair<float16>(both, factors, codes::SIGNS);
      }
    }
  }
};
